"""The Comfy Compiler's recording of allocations: over the real comfy-aimdo on a GPU, and else over its rules."""

import sys
import threading
from contextlib import contextmanager

import comfy.model_prefetch as prefetch
import torch

_ERROR = "aimdo memory compile error"


class RulesOfAGraph:
    """A recording cannot be begun while it is open, and its pause is a flag."""

    rogue_count = 0

    def __init__(self):
        self.is_open, self.is_paused, self.has_failed = True, False, False

    def _require(self, condition):
        if not condition or self.has_failed:
            raise RuntimeError(_ERROR)

    def push(self):
        self._require(not self.is_open)
        self.is_open = True

    def pop(self):
        self._require(self.is_open)
        self.is_open = False

    def iterate(self, _):
        self._require(self.is_open)

    def pause(self):
        self._require(self.is_open)
        self.is_paused = True

    def resume(self):
        self._require(self.is_open)
        self.is_paused = False

    def abort(self):
        self.is_open = False


class Recorder:
    """Adds today's functions to the host's `model_prefetch`."""

    def __init__(self, monkeypatch):
        self.graphs, self.is_open, self.is_paused = {}, False, False
        self.finished, self.rogues = [], 0
        """For each recording that was begun, whether it lasted to the end of its step."""
        self._usual_pop = prefetch.prefetch_queue_pop
        monkeypatch.setattr(prefetch, "MALLOC_GRAPHS", self.graphs, raising=False)
        for name in ("malloc_graph_begin", "malloc_graph_end", "cleanup_malloc_graph", "pause_malloc_graph"):
            monkeypatch.setattr(prefetch, name, getattr(self, name), raising=False)
        monkeypatch.setattr(prefetch, "prefetch_queue_pop", self.prefetch_queue_pop)

    @property
    def graph(self):
        return self.graphs.get(threading.get_ident())

    @property
    def is_recording(self):
        return self.is_open and not self.is_paused

    def malloc_graph_begin(self, device):
        if self.graph is not None:
            self.graph.push()
        elif device.type == "cuda":
            from comfy_aimdo import malloc_graph

            self.graphs[threading.get_ident()] = malloc_graph.record(torch.cuda.current_stream(device))
        else:
            self.graphs[threading.get_ident()] = RulesOfAGraph()
        self.is_open, self.is_paused = True, False
        self.finished.append(False)

    def malloc_graph_end(self):
        if self.is_open:
            self.graph.pop()
            self.is_open, self.finished[-1] = False, True

    def cleanup_malloc_graph(self):
        graph = self.graphs.pop(threading.get_ident(), None)
        if self.is_open:
            graph.abort()
        elif graph is not None:
            self.rogues += graph.rogue_count
            if torch.cuda.is_available():
                torch.cuda.synchronize()
        self.is_open = False

    @contextmanager
    def pause_malloc_graph(self):
        self._set_paused(True)
        try:
            yield
        finally:
            self._set_paused(False)

    def _set_paused(self, is_paused):
        if self.is_open:
            (self.graph.pause if is_paused else self.graph.resume)()
        self.is_paused = is_paused

    def prefetch_queue_pop(self, queue, device, module):
        """A model's own calls end one block's scope, and begin the next."""
        if self.is_open and sys._getframe(1).f_globals["__name__"].startswith("comfy."):
            self.graph.iterate(None if module is None else "block")
        self._usual_pop(queue, device, module)


def recorded_forward(usual):
    """H3 records its whole forward, and does not end the recording when that raises."""

    def forward(self, x, *args, **kwargs):
        results = [torch.empty_like(each) for each in x]
        prefetch.malloc_graph_begin(x[0].device)
        torch._foreach_copy_(results, usual(self, x, *args, **kwargs))
        prefetch.malloc_graph_end()
        return results

    return forward
