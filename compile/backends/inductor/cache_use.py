"""Has torch.compile work in our cache. Checking the cache takes time, so it waits until a step really builds."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from ...config.target import Target
from ...status.status import Status


@dataclass
class _Use:
    target: Target
    status: Status
    until_the_end: ExitStack = field(default_factory=ExitStack)
    began: float = field(default_factory=time.time)
    is_checked: bool = False


_use: ContextVar[_Use] = ContextVar("cache_use")


@contextmanager
def counting_builds(target: Target, status: Status) -> Iterator[None]:
    """Keeps what torch.compile builds in the target's cache, and tells `status` of it."""
    from torch._dynamo.utils import counters

    graphs, hits = counters["stats"]["unique_graphs"], counters["inductor"]["fxgraph_cache_hit"]
    use, cache = _Use(target, status), target.cache
    with cache.in_use(), use.until_the_end:
        use.until_the_end.callback(_use.reset, _use.set(use))
        yield
    loads = counters["inductor"]["fxgraph_cache_hit"] - hits
    status.cache_loads += loads
    if (builds := counters["stats"]["unique_graphs"] - graphs - loads) > 0:
        status.builds += builds
        cache.trim()


@contextmanager
def one_build() -> Iterator[None]:
    """Within `counting_builds`. Kernels are tuned when they first run, so the cache stays open until its end."""
    use = _use.get()
    cache = use.target.cache
    use.target.before_build()
    if not use.is_checked:
        cache.record(use.began)  # Kernels that this step has built so far
        use.until_the_end.enter_context(cache.building(use.status))
        use.is_checked = True
    began = time.time()
    try:
        yield
    except Exception as error:
        cache.discard(began)
        if cache.could_not_take(error):
            cache.avoid(error)
            _forget_failed_libraries()
        raise


def _forget_failed_libraries() -> None:
    """Inductor remembers each C++ build, and would raise a failed one's error again."""
    from torch._inductor import codecache

    for name in ("CppCodeCache", "CppPythonBindingsCodeCache", "CppWrapperCodeCache"):
        getattr(codecache, name).cache_clear()
