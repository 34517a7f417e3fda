"""Dynamic VRAM on a CPU: the host's own patcher, casts and prefetching, over an imitation of comfy-aimdo's pages.

A paged layer's weight is a meta tensor, so it can be read only through its page. An evicted page is filled with NaN.
When all are evicted they also move, so that whatever still points at them reads NaN even after they have come back.
"""

import itertools
from array import array
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import comfy.model_management as management
import comfy.model_patcher
import comfy.model_prefetch
import comfy_aimdo.host_buffer
import comfy_aimdo.torch
import cpu_graphs
import torch
from hosting import forget_results, in_prompt, not_foreign, unload_models

PAGE = 2**20
_NAN = 0xFF
"""In every floating-point type."""
_serials = itertools.count(1)


class Pages:
    """Stands for aimdo's `ModelVBAR`. A page above the watermark is refused until `prioritize`."""

    moves = True

    def __init__(self, size):
        self.max_size = size
        self._memories = [torch.empty(size + PAGE, dtype=torch.uint8)]
        """Those that were left stay allocated, so that their addresses are not used again."""
        self.base_addr, self._used = self._memories[0].data_ptr(), 0
        self._resident, self.pins = {}, {}
        self._limit = 0
        self.prioritize()

    def alloc(self, size):
        start = -(-self._used // 512) * 512
        self._used = start + size
        return self, self.base_addr + start, size

    def tensor(self, address, size):
        return self._memories[-1][address - self.base_addr :][:size]

    def fault(self, address, size):
        pages = self._pages_of(address, size)
        if pages[-1] >= self._watermark:
            return None
        for page in pages:
            if page not in self._resident:
                self._poison(page)
                self._resident[page] = next(_serials)
            self.pins[page] = self.pins.get(page, 0) + 1
        return array("I", map(self._resident.get, pages))

    def unpin(self, address, size):
        for page in self._pages_of(address, size):
            self.pins[page] -= 1
            if not self.pins[page]:
                del self.pins[page]
                if page >= self._watermark:
                    self._evict(page)

    def free_memory(self, size):
        before = self.loaded_size()
        while before - self.loaded_size() < size and self._watermark > self._limit:
            self._watermark -= 1
            if self._watermark in self._resident and self._watermark not in self.pins:
                self._evict(self._watermark)
        if self.moves and before and not self._resident:
            with torch.inference_mode(False):
                self._memories.append(torch.empty_like(self._memories[0]))
            cpu_graphs.note_that_memory_moved()
        return before - self.loaded_size()

    def prioritize(self):
        self._watermark = self.max_size // PAGE + 1

    def set_watermark_limit(self, size):
        self._limit = -(-size // PAGE)

    def loaded_size(self):
        return PAGE * len(self._resident)

    def get_residency(self):
        return [1 + 2 * (page in self.pins) for page in self._resident]

    def _pages_of(self, address, size):
        return range((address - self.base_addr) // PAGE, (address - self.base_addr + size - 1) // PAGE + 1)

    def _evict(self, page):
        del self._resident[page]
        self._poison(page)

    def _poison(self, page):
        self._memories[-1][page * PAGE :][:PAGE].fill_(_NAN)


class Patcher(comfy.model_patcher.ModelPatcherDynamic):
    def _vbar_get(self, create=False):
        ranges = self.model.dynamic_vbars
        if create and self.load_device not in ranges:
            ranges[self.load_device] = Pages(5 * self.model_size())
        return ranges.get(self.load_device)

    def load(self, *args, **kwargs):
        super().load(*args, **kwargs)
        for layer in (each for each in self.model.modules() if hasattr(each, "_v")):
            for name in ("weight", "bias"):
                if (stored := getattr(layer, name, None)) is not None and not hasattr(stored, "in_ram"):
                    hidden = torch.nn.Parameter(stored.to("meta"), requires_grad=False)
                    hidden.in_ram, hidden._model_dtype = stored, getattr(stored, "_model_dtype", stored.dtype)
                    setattr(layer, name, hidden)

    def partially_unload(self, device_to, memory_to_free=0, force_patch_weights=False):
        freed = 0 if self._vbar_get() is None else self._vbar_get().free_memory(memory_to_free)
        return freed + (self.restore_loaded_backups() if freed < memory_to_free else 0)


class OffloadStream(nullcontext):
    """With its scratch memory, for weights that get no page. That is overwritten when the stream's turn comes again."""

    def __init__(self):
        super().__init__()
        self._memory, self._used = torch.empty(2**28, dtype=torch.uint8), 0

    def wait_stream(self, _): ...

    def begin_turn(self):
        self._memory[: self._used].fill_(_NAN)
        self._used = 0
        return self

    def size(self):
        return len(self._memory)

    def get(self, size, offset):
        self._used = max(self._used, offset + size)
        return self, offset, size

    def tensor(self, offset, size):
        return self._memory[offset:][:size]


@contextmanager
def paging_on_the_cpu(monkeypatch):
    """Models that are loaded within it are paged. None may leave a page pinned."""

    def gather(tensors, destination, non_blocking=False, stream=None, r2=None):
        usual_gather([getattr(each, "in_ram", each) for each in tensors], destination, r2=r2)

    def new_pages(self, size, usual=Pages.__init__):
        usual(self, size)
        made.append(self)

    usual_gather, streams, made = management.cast_to_gathered, itertools.cycle([OffloadStream(), OffloadStream()]), []
    for owner, name, value in (
        (Pages, "__init__", new_pages),
        (comfy.model_patcher, "CoreModelPatcher", Patcher),
        (comfy.ops, "materialize_meta_param", not_foreign(lambda *_: None)),
        (management, "is_device_cpu", lambda _: False),
        (management, "NUM_STREAMS", 2),
        (management, "get_offload_stream", lambda _: next(streams).begin_turn()),
        (management, "get_aimdo_cast_buffer", lambda stream, _: stream),
        (management, "cast_to_gathered", gather),
        (management.args, "disable_pinned_memory", True),
        (comfy_aimdo.host_buffer, "HostBuffer", lambda *_: SimpleNamespace(size=0)),
        (comfy_aimdo.torch, "aimdo_to_tensor", lambda memory, _: memory[0].tensor(*memory[1:])),
    ):
        monkeypatch.setattr(owner, name, value)
    try:
        yield
        assert made, "no model was paged"
        assert not any(pages.pins for pages in made), "a page stayed pinned"
    finally:
        in_prompt(comfy.model_prefetch.cleanup_prefetch_queues)
        unload_models()
        forget_results()
