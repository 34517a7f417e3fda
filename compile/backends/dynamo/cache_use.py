"""Has the compilers work in our cache. Checking the cache takes time, so it waits until a step really builds."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar

from ...cache.store import Cache
from ...config.target import Target
from ...status.status import Status
from ...utils.scoped import variable_set


class CacheUse:
    def __init__(self, target: Target, status: Status) -> None:
        self.target, self.status = target, status
        self.cached_graphs = 0
        """Those that were traced in this step, and for which the fuser had to build nothing."""
        self.until_the_end = ExitStack()
        self._checked: Cache | None = None

    def checked_cache(self) -> Cache:
        """The target's, or the one that stands in for it."""
        if self._checked is None:
            self._checked = self.until_the_end.enter_context(self.target.cache.checked(self.status))
        return self._checked


_use: ContextVar[CacheUse] = ContextVar("cache_use")


def current_use() -> CacheUse:
    """Within `counting_builds`."""
    return _use.get()


@contextmanager
def counting_builds(target: Target, status: Status) -> Iterator[None]:
    """Surrounds a step, and tells `status` what has been built in it."""
    from torch._dynamo.utils import counters

    graphs, hits = counters["stats"]["unique_graphs"], counters["inductor"]["fxgraph_cache_hit"]
    use = CacheUse(target, status)
    with use.until_the_end, variable_set(_use, use):
        yield
    loads = counters["inductor"]["fxgraph_cache_hit"] - hits + use.cached_graphs
    status.cache_loads += loads
    if (builds := counters["stats"]["unique_graphs"] - graphs - loads) > 0:
        status.builds += builds
        target.cache.trim()


@contextmanager
def one_build() -> Iterator[None]:
    """Within `counting_builds`. It surrounds a build, and also that build's first run, which tunes its kernels."""
    use = _use.get()
    use.target.before_build()
    cache, began = use.checked_cache(), time.time()
    with cache.in_use():
        try:
            yield
        except Exception as error:
            cache.discard(began)  # Before `in_use` ends, and takes the new files for sound.
            if cache.could_not_take(error):
                cache.avoid(error)
                _forget_failed_libraries()
            raise
    cache.record(began)


def _forget_failed_libraries() -> None:
    """Inductor remembers each C++ build, and would raise a failed one's error again."""
    from torch._inductor import codecache

    for name in ("CppCodeCache", "CppPythonBindingsCodeCache", "CppWrapperCodeCache"):
        getattr(codecache, name).cache_clear()
