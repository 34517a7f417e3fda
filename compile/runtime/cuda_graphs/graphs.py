"""CUDA graphs over any function of tensors."""

import contextlib
import functools
import gc
import sys
import threading
import traceback
import warnings
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from ...ops.kernels.driver import cuda_driver
from ...status.status import summary
from ...utils.comparing import disagreement
from ...utils.nested import fresh_containers, layout_of, map_tensors, tensors_in
from ...utils.outcome import is_out_of_memory
from ..host import Host

Inputs = TypeVar("Inputs")
Result = TypeVar("Result")

_FEWEST_FOR_ONE_LAUNCH = 4

_capturing = threading.RLock()
_stream_locks: defaultdict[int, Any] = defaultdict(threading.RLock)
"""For each card's capture stream. One thread's warm-up would become part of another's graph."""


class CaptureError(Exception):
    """Its text is for the user."""


@dataclass
class _Recording:
    graph: torch.cuda.CUDAGraph
    layout: Hashable
    inputs: object
    outputs: object
    changed: Sequence[int]
    """Which of the inputs' tensors the function changes. It may return them too."""

    @functools.cached_property
    def slots(self) -> list[Tensor]:
        return tensors_in(self.inputs)


class Graphs:
    """The graphs of one function on one device. They share a memory pool.

    Those of equal shapes also share the tensors that inputs are copied to and results are copied from.

    The owner supplies each key, and calls `clear` when any memory that the function reads, other
    than its inputs, has moved.
    """

    def __init__(self, device: torch.device, dtype: torch.dtype, host: Host, most: int, stride: int = 1) -> None:
        """`dtype` is what the function computes in. The CPU stays at most two `stride`s of replays ahead."""
        self._device, self._dtype, self._host = device, dtype, host
        self._most, self._stride, self._replays = most, stride, 0
        self._recordings: OrderedDict[Hashable, _Recording] = OrderedDict()
        self._in_use: set[Hashable] = set()
        self._pool: Any = None
        self._previous_replay: torch.cuda.Event | None = None
        self._stream: torch.cuda.Stream | None = None
        """That of the latest replay."""

    def __contains__(self, key: Hashable) -> bool:
        return key in self._recordings

    def __len__(self) -> int:
        return len(self._recordings)

    def __del__(self) -> None:
        if not sys.is_finalizing():
            self.clear()

    def has_room(self) -> bool:
        """False once this run uses every slot: evicting then would recapture on each step."""
        return len(self._in_use) < self._most

    def end_run(self) -> None:
        self._in_use.clear()

    def record(
        self, key: Hashable, function: Callable[[Inputs], Result], inputs: Inputs, expected: Result, used: object
    ) -> Result:
        """Capture `function(inputs)`, and return a replay that agrees with `expected`, which `warm_up` returned.

        If `function` works in place, `used` is the copy of `inputs` that `warm_up` was given.

        Raises `CaptureError` after dropping every graph, or torch's error when memory runs out.
        """
        try:
            self._capture(key, function, inputs, expected, used)
            outputs: Result = self.replay(key, inputs)
            if (wrong := disagreement(outputs, expected, self._dtype)) is None:
                return outputs
            problem = f"its replay gave {wrong}"
        except Exception as error:
            if is_out_of_memory(error):
                self._recordings.pop(key, None)
                raise torch.OutOfMemoryError(summary(error)) from error
            problem = f"the capture failed ({summary(error)})"
        self.clear()
        raise CaptureError(problem)

    def warm_up(self, function: Callable[[Inputs], Result], new_inputs: Callable[[], Inputs]) -> tuple[Inputs, Result]:
        """Returns inputs and what `function` made of them. Raises `CaptureError` if `function` waits for the GPU.

        Under cudaMallocAsync such a wait would break the capture, and a broken capture aborts the process.
        """
        for _ in range(2):  # A first call may wait while it tunes its kernels.
            outputs, has_waited = self._run_on_the_capture_stream(function, inputs := new_inputs())
            if not has_waited:
                return inputs, outputs
        raise CaptureError("the capture failed (the model waits for the GPU)")

    def _run_on_the_capture_stream(self, function: Callable[[Inputs], Result], inputs: Inputs) -> tuple[Result, bool]:
        """So that libraries set up before the capture."""
        stream, current = _capture_stream(self._device), torch.cuda.current_stream(self._device)
        with _stream_locks[self._device.index]:
            stream.wait_stream(current)
            try:
                with torch.cuda.stream(stream), _noting_waits() as waits:
                    outputs = function(inputs)
            finally:
                stream.synchronize()
        given = {each.untyped_storage().data_ptr() for each in tensors_in(inputs)}
        for each in tensors_in(outputs):  # New memory belongs to the capture stream, and the caller reads it.
            if each.untyped_storage().data_ptr() not in given:
                each.record_stream(current)
        return outputs, bool(waits)

    def _capture(
        self, key: Hashable, function: Callable[..., object], inputs: object, example: object, used: object
    ) -> None:
        after = tensors_in(used)
        returned = [
            next((place for place, each in enumerate(after) if each is result), None) for result in tensors_in(example)
        ]
        pairs = enumerate(zip(tensors_in(inputs), after, strict=False))
        changed = [place for place, (old, new) in pairs if place in returned or not old.equal(new)]
        strides = [each.stride() for each in after]
        layout = (layout_of(inputs), *map(layout_of, tensors_in(example)), *returned, *strides)
        alike = next((each for each in self._recordings.values() if each.layout == layout), None)
        # Results are copied out, so the graph frees all that it allocates and the next can reuse it.
        if alike is None:
            static_inputs, places = (
                map_tensors(torch.empty_like, inputs) if used is None else same_strides(used),
                iter(returned),
            )
            slots = tensors_in(static_inputs)
            static_outputs = map_tensors(
                lambda each: torch.empty_like(each) if (at := next(places)) is None else slots[at], example
            )
        else:
            static_inputs, static_outputs = alike.inputs, alike.outputs
        recording = _Recording(torch.cuda.CUDAGraph(), layout, static_inputs, static_outputs, changed)
        if not self._recordings:
            self._pool = torch.cuda.graph_pool_handle()
        with _stream_locks[self._device.index], _capturing, _without_garbage_collection():
            torch.cuda.synchronize(self._device)
            if alike is None:
                torch.cuda.empty_cache()
            with self._host.without_evictions(), torch.cuda.stream(_capture_stream(self._device)):
                recording.graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")
                try:
                    _copy(tensors_in(static_outputs), tensors_in(function(fresh_containers(static_inputs))))
                except BaseException as error:
                    # The attempt's tensors must be freed inside the capture that allocated them.
                    traceback.clear_frames(error.__traceback__)
                    raise
                finally:
                    self._end_capture(recording.graph)
        self._recordings[key] = recording
        if len(self._recordings) > self._most:
            self._recordings.popitem(last=False)

    def _end_capture(self, graph: torch.cuda.CUDAGraph) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            # torch leaves its allocator and its random generator in capture mode, and the next job
            # would fail on either. Only a capture that ends well resets the generator.
            with contextlib.suppress(RuntimeError):
                _leave_pool(self._device, self._pool)
            scratch, harmless = torch.empty(1, device=self._device), torch.cuda.CUDAGraph()
            harmless.capture_begin(capture_error_mode="thread_local")
            scratch.zero_()
            harmless.capture_end()
            raise

    def replay(self, key: Hashable, inputs: object) -> Any:
        recording = self._recordings[key]
        self._recordings.move_to_end(key)
        self._in_use.add(key)
        given = tensors_in(inputs)
        stream = torch.cuda.current_stream(self._device)
        if self._stream is not None and stream != self._stream:
            stream.wait_stream(self._stream)  # Another thread's replay may still be using the buffers.
        self._stream = stream
        _copy(recording.slots, given)
        recording.graph.replay()
        outputs = _results(recording, given)
        # Python could queue a whole run at once. Staying a little ahead keeps the GPU busy, the
        # progress bar true and Cancel prompt.
        self._replays += 1
        if self._replays % self._stride == 0:
            previous, self._previous_replay = self._previous_replay, torch.cuda.Event()
            self._previous_replay.record(stream)
            if previous is not None:
                previous.synchronize()
        return outputs

    def clear(self) -> None:
        if self._recordings:
            with _capturing:
                torch.cuda.synchronize(self._device)
                self._recordings.clear()
                _return_graph_memory(self._device)
        self._in_use.clear()


def _results(recording: _Recording, given: list[Tensor]) -> object:
    """Copied out of the buffers. What the function has changed goes back into the tensors that it was `given`."""
    slots = recording.slots
    if not recording.changed and len(tensors_in(recording.outputs)) < _FEWEST_FOR_ONE_LAUNCH:
        return map_tensors(Tensor.clone, recording.outputs)
    owners = {id(slots[place]): given[place] for place in recording.changed}
    outputs = map_tensors(
        lambda each: owners[id(each)] if id(each) in owners else torch.empty_like(each), recording.outputs
    )
    results = [*(slots[place] for place in recording.changed), *tensors_in(recording.outputs)]
    pairs = {
        id(source): (target, source)
        for target, source in zip([*owners.values(), *tensors_in(outputs)], results, strict=True)
    }
    _copy([target for target, _ in pairs.values()], [source for _, source in pairs.values()])
    return outputs


def same_strides(nest: Inputs) -> Inputs:
    """A copy that a compiler cannot tell from `nest`."""
    return map_tensors(lambda each: each.new_empty_strided(each.shape, each.stride()).copy_(each), nest)


def can_replay(device: torch.device) -> bool:
    return device.type == "cuda"


def math_settings() -> Hashable:
    """The process-wide switches that decide which kernels a capture records. Part of every key."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    precision = (
        (matmul.fp32_precision, cudnn.conv.fp32_precision)  # type: ignore[attr-defined]
        if hasattr(cudnn, "conv")
        else (matmul.allow_tf32, cudnn.allow_tf32)
    )
    return (
        precision,
        cudnn.enabled,
        getattr(matmul, "allow_fp16_accumulation", False),  # The torch that nexfort needs lacks it.
        matmul.allow_fp16_reduced_precision_reduction,
        matmul.allow_bf16_reduced_precision_reduction,
    )


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    """In one launch where all are alike, as a ControlNet's 13 results are."""
    by_type: dict[torch.dtype, list[tuple[Tensor, Tensor]]] = {}
    for target, source in zip(targets, sources, strict=True):
        if target is not source:
            by_type.setdefault(target.dtype, []).append((target, source))
    for pairs in by_type.values():
        if len(pairs) < _FEWEST_FOR_ONE_LAUNCH:
            for target, source in pairs:
                target.copy_(source)
        else:
            torch._foreach_copy_([target for target, _ in pairs], [source for _, source in pairs])


@contextlib.contextmanager
def _noting_waits() -> Iterator[list[str]]:
    """Lists the calls in which this thread waits for the GPU.

    The switch holds for all threads, so it only warns. A warning comes on the thread that has waited.
    """
    waits: list[str] = []
    before, thread, show = torch.cuda.get_sync_debug_mode(), threading.get_ident(), warnings.showwarning

    def note(message: Warning | str, *details: Any, **more: Any) -> None:
        if "synchroniz" not in str(message).lower():
            show(message, *details, **more)
        elif threading.get_ident() == thread:
            waits.append(str(message))

    with warnings.catch_warnings():
        warnings.filterwarnings("always", ".*synchroniz")
        warnings.showwarning = note
        torch.cuda.set_sync_debug_mode("warn")
        waits.clear()  # The switch itself warns that it is a prototype.
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode(before)


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """A collected model frees pinned memory, and that call would break the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One stream for all captures, because cuBLAS keeps a workspace for each stream it has seen."""
    return torch.cuda.Stream(device)


def _leave_pool(device: torch.device, pool: object) -> None:
    in_nexforts_torch: Any = getattr(torch._C, "_cuda_endAllocateCurrentStreamToPool", None)
    getattr(torch._C, "_cuda_endAllocateToPool", in_nexforts_torch)(device.index, pool)


def _return_graph_memory(device: torch.device) -> None:
    """Under cudaMallocAsync the driver keeps dead graphs' memory, and torch has no call to free it."""
    if torch.version.hip is None and torch.cuda.get_allocator_backend() == "cudaMallocAsync":
        cuda_driver().cuDeviceGraphMemTrim(device.index)
