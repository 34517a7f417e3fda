"""Runs a plain function through the fuser, on the GPU if there is one, and sets the result against torch's."""

import tempfile
from collections import Counter
from contextlib import nullcontext
from pathlib import Path

import torch
from comfyui_quickstep.compile.backends.fuser import nvrtc
from comfyui_quickstep.compile.backends.fuser.codegen import Launch
from comfyui_quickstep.compile.backends.fuser.graph import FusedGraph
from comfyui_quickstep.compile.cache.store import Cache
from comfyui_quickstep.compile.ops.operators import timings_in

from . import load_on_the_cpu

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
TOLERANCES = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}
ALL_SIZES = range(2**31)
CACHE = Cache(Path(tempfile.gettempdir(), "quickstep-test-kernels"))


def noise(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed + sum(shape))).to(DEVICE, dtype)


class Fused:
    """`function` returns a sequence."""

    def __init__(self, function, written=()):
        self.function, self.graph = function, FusedGraph(function, written, ALL_SIZES, self)
        self.kernels, self.was_unfused = set(), False

    def building(self):
        return nullcontext()

    def device(self):
        return DEVICE

    def load(self, kernels, is_new_graph):
        self.kernels.update(kernels)
        return (nvrtc.load if DEVICE.type == "cuda" else load_on_the_cpu)(kernels, DEVICE, CACHE)[0]

    def note_unfused(self):
        self.was_unfused = True

    @property
    def steps(self):
        return list(self.graph.programs.values())[-1].schedule.steps

    @property
    def launches(self):
        return sum(isinstance(step, Launch) for step in self.steps)

    @property
    def calls(self):
        return Counter(step.name for step in self.steps if not isinstance(step, Launch))

    def check(self, *inputs, tolerance=None):
        """The results, the inputs afterwards, the strides and the shared memory must all be as torch has them."""
        ours, theirs = ([_copy_of(each) for each in inputs] for _ in range(2))
        with torch.inference_mode(), timings_in(CACHE):
            actual, expected = [*self.graph(*ours), *ours], [*self.function(*theirs), *theirs]
        assert not self.was_unfused
        pairs = [pair for pair in zip(actual, expected, strict=True) if isinstance(pair[1], torch.Tensor)]
        for place, (got, wanted) in enumerate(pairs):
            assert (got.shape, got.dtype, _strides(got)) == (wanted.shape, wanted.dtype, _strides(wanted)), place
            limit = TOLERANCES.get(wanted.dtype, 0) if tolerance is None else tolerance
            assert _worst_row(got, wanted) <= limit, (place, _worst_row(got, wanted))
        assert _sharing([got for got, _ in pairs]) == _sharing([wanted for _, wanted in pairs])
        return self


def _copy_of(value):
    if not isinstance(value, torch.Tensor):
        return value
    memory = torch.empty(0, dtype=value.dtype, device=value.device).set_(value.untyped_storage().clone())
    return memory.as_strided(value.shape, value.stride(), value.storage_offset())


def _strides(tensor):
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1 and tensor.numel()]


def _sharing(tensors):
    memories = [each.untyped_storage().data_ptr() for each in tensors if each.numel()]
    return list(map(memories.index, memories))


def _worst_row(got, wanted):
    """One wrong token among many must show."""
    if not wanted.numel():
        return 0
    got, wanted = (torch.atleast_1d(each.float().double()) for each in (got, wanted))
    sizes = wanted.norm(dim=-1)
    return float(((got - wanted).norm(dim=-1) / sizes.clamp(min=float(sizes.mean()) + 1e-9)).max())
