"""Builds Triton kernels side by side, by running each on a small sample."""

import logging
import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass

import torch

from ..cache.store import Cache
from ..config.target import Target
from ..status.status import Status, summary
from ..utils.outcome import BackendError, is_out_of_memory
from .triton_support import explain_build_failure, why_no_triton

Sample = Callable[[], object]
Build = tuple[str, Hashable]
"""A kernel's module, and its variant."""

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Builds:
    target: Target
    status: Status
    needed: Sequence[Sample]
    optional: Mapping[Build, Sample]
    """A card may lack the instructions or the shared memory for one of these."""

    def run(self) -> set[Build]:
        """Returns the optional samples that ran. Raises `BackendError`, unless memory or the disk is at fault."""
        cache = self.target.cache
        with self.status.working("Building kernels"):
            try:
                return self._run_in(cache, is_the_spare=False)
            except Exception as first_error:
                if is_out_of_memory(first_error):
                    raise
                try:
                    built = self._run_in(cache.spare(), is_the_spare=True)
                except Exception as error:
                    if is_out_of_memory(error) or cache.could_not_take(error):
                        raise
                    raise BackendError(explain_build_failure(error)) from error
                if not cache.could_not_take(first_error):
                    cache.clear_builds()
                self.status.note(cache.trouble(summary(first_error)))
                return built

    def _run_in(self, cache: Cache, is_the_spare: bool) -> set[Build]:
        from .kernels.launch import Kernel, NotBuilt

        opened = cache.in_use(even_over_users=True) if is_the_spare else cache.building(self.status)
        with opened, ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
            builds, loads = Kernel.builds, Kernel.cache_loads
            needed = [pool.submit(self._on_device, sample) for sample in self.needed]
            optional = {name: pool.submit(self._on_device, sample) for name, sample in self.optional.items()}
            try:
                while wait([*needed, *optional.values()], timeout=0.1).not_done:
                    self.target.poll_cancel()
            finally:
                pool.shutdown(cancel_futures=True)
            for unit in needed:
                try:
                    unit.result()
                except NotBuilt:
                    self.status.note(f"some layers run on torch's kernels: {why_no_triton()}")
        self.status.builds += Kernel.builds - builds
        self.status.cache_loads += Kernel.cache_loads - loads
        if Kernel.builds > builds:
            cache.trim()
        failures = {name: error for name, unit in optional.items() if (error := unit.exception())}
        for failure in failures.values():
            # The needed kernels are mostly prebuilt, so it is these that meet a damaged or full cache.
            if is_out_of_memory(failure) or (isinstance(failure, OSError | ValueError) and not is_the_spare):
                raise failure
        if failures:
            logger.debug("These kernels do not run on this card: %s", failures)
        return optional.keys() - failures.keys()

    def _on_device(self, sample: Sample) -> None:
        with torch.cuda.device(self.target.device):
            sample()
            torch.cuda.synchronize()
