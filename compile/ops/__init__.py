"""Operations: their references, their kernels, and how those are built and timed."""
