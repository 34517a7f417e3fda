"""Imports a compiler in the background, while ComfyUI encodes the prompt and loads the model."""

import functools
import importlib
import logging
import threading

# Each module, and its slow first call, which hashes a library for the cache's keys.
_TRITON = (("triton.runtime.cache", "triton_key"), ("triton.compiler.compiler", "triton_key"))
_INDUCTOR = (
    ("torch._inductor.compile_fx", ""),
    ("torch._inductor.lowering", ""),
    ("torch._inductor.codecache", "torch_key"),
)

logger = logging.getLogger(__name__)


@functools.cache
def preload(*, inductor: bool) -> threading.Thread:
    """Starts once. Join the thread before compiling: two threads must not import the same package."""
    work = (_INDUCTOR, preload(inductor=False)) if inductor else (_TRITON, None)
    thread = threading.Thread(target=_load, args=work, daemon=True)
    thread.start()
    return thread


def _load(modules: tuple[tuple[str, str], ...], after: threading.Thread | None) -> None:
    if after is not None:
        after.join()
    for name, function in modules:
        try:
            getattr(importlib.import_module(name), function, lambda: None)()
        except Exception as error:  # The back end meets it again, and tells the user.
            logger.debug("%s did not load: %s", name, error)
