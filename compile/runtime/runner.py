"""Gives each region of a model the best route that works, down to the host's own forward.

All work on a call lies inside one error boundary, in `Runner._run_region`. `recovery.py` says what follows a failure.
"""

import logging
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn
from torch.utils._device import DeviceContext

from ..config.settings import Settings
from ..utils.outcome import (
    BackendError,
    Cause,
    DoesNotFit,
    PageFaultRefused,
    Reason,
    StaleTwin,
    Unsupported,
    is_out_of_memory,
)
from .call import AnyCall
from .fast_path import FastPath
from .guards import ModuleGuards
from .host import Host
from .recovery import Action, Failure, Progress, Scope, choose_action, choose_scope
from .region import Kinds, Region
from .run import NodeState, Run, fault_from, logging_errors
from .self_check import InputBackup
from .speedups import Speedups
from .step import Step
from .step_timer import StepTimer

Result = TypeVar("Result")
RunRegion = Callable[[AnyCall], object]

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_OUT_OF_MEMORY = Reason("memory ran out, so this run went on without the speed-up", Cause.MEMORY)

logger = logging.getLogger(__name__)


class _RepeatStep(BaseException):
    """Not an `Exception`, so that no handler in the model's forward swallows it."""

    def __init__(self, region: Region, failure: Failure) -> None:
        self.region, self.failure = region, failure


class Runner:
    """Serves one model on one device."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._regions: dict[str, Region] = {}
        self._speedups = Speedups(host)
        self._outer_guards: ModuleGuards | None = None
        self._kinds: dict[Hashable, Kinds] = {}
        self._settings: tuple[Settings, torch.dtype, bool] | None = None
        """What the regions were built for."""
        self._given_up: Reason | None = None
        """Why all regions stay plain for the rest of this run."""
        self._lock = threading.Lock()
        """Held while a twin is in use."""

    def run(self, call: AnyCall, node: NodeState) -> object:
        """Makes the call of a model that is one region."""
        return self.step(lambda run_region: run_region(call), node)

    def step(self, model: Callable[[RunRegion], Result], node: NodeState, inputs: InputBackup | None = None) -> Result:
        """`model` makes one call of the whole model, and hands each region's call to the function that it is given.

        With a backup of the model's `inputs` the step may be repeated. Give none if foreign code is known to run.
        """
        with Run() if node.run is None else nullcontext(node.run) as run:
            run.join(self)
            timer = StepTimer(node, run, self._host, self._speedups)
            step, repeat = Step(node, run, timer, is_repeatable=inputs is not None), None
            preparations = step.status.preparations
            try:
                result = model(partial(self._run_region, step))
            except _RepeatStep as asked:
                repeat = asked.region, asked.failure
            except BaseException:
                if step.status.preparations > preparations or not step.status.routes:
                    step.status.stop()
                raise
            finally:
                with logging_errors():
                    step.leave_backends()
                    self._host.after_step()
            if repeat is not None and inputs is not None:
                inputs.restore()
                step.start_over()
                step.add_plain()
                result = model(lambda call: call.run_host())
                self._switch_off(*repeat, step)
        with logging_errors():
            step.finish(self.held_bytes)
        return result

    def finds_foreign_code_around(self, model: nn.Module, regions: tuple[nn.Module, ...]) -> bool:
        """Whether the rest of `model` runs any, so that a step must not be repeated."""
        if self._outer_guards is None or self._outer_guards.skipped != regions:
            self._outer_guards = ModuleGuards(self._host.rules, skipped=regions)
        return self._outer_guards.finds_foreign_code(model)

    def release_weights(self) -> None:
        with self._idle_paths() as paths:
            for path in paths:
                path.weights.binder.release_weights()

    def end_run(self) -> None:
        with self._idle_paths() as paths:
            self._given_up = None
            self._speedups.end_run()
            for region in self._regions.values():
                region.end_run()
            for path in paths:
                path.end_run()
        if paths:
            self._host.report_held(self.held_bytes)

    def release(self) -> None:
        """Free all GPU memory. The next call takes it again."""
        with self._idle_paths() as paths:
            for path in paths:
                path.release()

    def close(self) -> None:
        self.release()
        self._regions, self._outer_guards = {}, None

    def is_ready_for(self, settings: Settings) -> bool:
        has_checked = any(region.path and region.path.kind.checked for region in list(self._regions.values()))
        return has_checked and self._settings is not None and self._settings[0] == settings

    @property
    def held_bytes(self) -> int:
        return sum(region.path.held_bytes for region in self._regions.values() if region.path)

    @contextmanager
    def _idle_paths(self) -> Iterator[list[FastPath[Any, Any]]]:
        """There are none while one is in use."""
        is_idle = self._lock.acquire(blocking=False)
        try:
            yield [region.path for region in self._regions.values() if region.path and is_idle]
        finally:
            if is_idle:
                self._lock.release()

    def _run_region(self, step: Step, call: AnyCall) -> object:
        self._host.poll_cancel()
        if not self._lock.acquire(blocking=False):  # A patch or another thread calls the model while it is at work.
            step.status.note("the model is called again while it runs, and that call is plain", Cause.FOREIGN_CODE)
            step.add_plain()
            return call.run_host()
        try:
            if call.place not in self._regions:
                self._regions[call.place] = Region(self._host)
            region, action, was_rebuilt = self._regions[call.place], Action.RETRY, False
            while action in (Action.RETRY, Action.STREAM, Action.REBUILD):
                try:
                    return self._run_fast(step, call, region)
                except Exception as error:
                    failure = self._describe(error, region, was_rebuilt)
                    if (action := choose_action(failure)) is Action.RAISE:
                        self._prepare_for(action, failure, step, call, region)
                        self._switch_off(region, failure, step)
                        raise
                # Outside the handler, so that the failed attempt's tensors are freed first.
                self._prepare_for(action, failure, step, call, region)
                was_rebuilt |= action is Action.REBUILD
        finally:
            self._lock.release()
        if action is Action.REPEAT_STEP_ON_HOST:
            raise _RepeatStep(region, failure)
        step.add_plain()
        if issubclass(failure.kind, Unsupported):
            self._switch_off(region, failure, step)
            return call.run_host()
        result = call.run_host()
        self._switch_off(region, failure, step)  # Had the host failed too, the input would be at fault.
        return result

    def _run_fast(self, step: Step, call: AnyCall, region: Region) -> object:
        if reason := self._given_up or _unusual_mode(call):
            raise Unsupported(*reason)
        settings = (step.settings, call.dtype, torch.is_inference_mode_enabled())
        if settings != self._settings:
            for each in self._regions.values():
                each.discard(step, "the settings changed")
            self._settings = settings
        if settings not in self._kinds:
            self._kinds[settings] = Kinds(call.device, call.dtype, self._host)
        outcome = region.run(call, step, self._kinds[settings])
        if region.path is not None and (error := region.path.finish()) is not None:
            failure = self._describe(error, region, was_rebuilt=True)  # A piece's fallback has got over it.
            self._prepare_for(Action.RUN_ON_HOST, failure, step, call, region)
            self._switch_off(region, failure, step)
        return outcome.result

    def _describe(self, error: Exception, region: Region, was_rebuilt: bool) -> Failure:
        path = region.path
        progress = Progress.NOTHING if path is None else path.undo()
        refusals = region.count_refusal() if isinstance(error, PageFaultRefused) else 0
        reason = error.reason if isinstance(error, Unsupported) else self._reason_for(error, progress, path)
        return Failure(type(error), reason, progress, refusals, path is not None and path.can_stream, was_rebuilt)

    def _reason_for(self, error: Exception, progress: Progress, path: FastPath[Any, Any] | None) -> Reason:
        with logging_errors():
            self._host.end_recording()  # While the failed attempt's tensors live. A shortage may have broken it too.
        if is_out_of_memory(error):
            return _OUT_OF_MEMORY
        if isinstance(error, StaleTwin):
            return Reason(str(error) or "a weight's shape or format changed", Cause.FAULT)
        if progress is Progress.FOREIGN_CODE_RAN:  # The host reports the error.
            return fault_from(error)
        logger.warning("Quickstep: the fast path failed, so the plain one runs.", exc_info=error)
        if self._host.cache.could_not_take(error):
            return Reason("a build could not be written, as on a full disk; the next run tries again")
        known = str(error) if isinstance(error, BackendError) else path and path.backend.explain(error)
        return Reason(known, Cause.FAULT) if known else fault_from(error)

    def _prepare_for(self, action: Action, failure: Failure, step: Step, call: AnyCall, region: Region) -> None:
        """Frees what is in the way of `action`."""
        with logging_errors():
            if action is Action.REBUILD:
                region.discard(step, failure.reason.words)
            if failure.reason.cause is Cause.FOREIGN_CODE:
                step.note_foreign_code()
            if (path := region.path) is None:
                return
            if failure.refusals or failure.reason is _OUT_OF_MEMORY:
                # The first refusal may be another program's brief need, so memory is only measured again.
                path.ran_short(call, by_our_estimate=failure.refusals in (0, 2))
            if action is Action.STREAM:
                path.start_streaming()
            elif action is not Action.RETRY:
                self._make_way_for_the_host(failure, step, path)
            if action is Action.REPEAT_STEP_ON_HOST:
                path.weights.binder.abandon_step()

    def _make_way_for_the_host(self, failure: Failure, step: Step, path: FastPath[Any, Any]) -> None:
        if failure.reason is _OUT_OF_MEMORY:
            for each in filter(None, (region.path for region in self._regions.values())):
                each.release()
        elif issubclass(failure.kind, DoesNotFit) or not issubclass(failure.kind, Unsupported):
            path.release()
        if not issubclass(failure.kind, Unsupported):
            step.leave_backends()
        path.weights.binder.release_weights()

    def _switch_off(self, region: Region, failure: Failure, step: Step) -> None:
        scope = choose_scope(failure)
        if scope is not Scope.CALL or failure.progress is not Progress.FOREIGN_CODE_RAN:
            step.status.note(*failure.reason)
        if scope is Scope.MODEL_FOR_THE_RUN:
            self._given_up = failure.reason
        elif scope is Scope.REGION_FOR_THE_RUN:
            region.give_up_for_the_run(failure.reason)
        elif scope is Scope.BACKEND:
            region.drop_backend(failure.reason)


def _unusual_mode(call: AnyCall) -> Reason | None:
    if call.device.type not in ("cuda", "cpu") or call.dtype not in _DTYPES:
        return Reason(f"there is no speed-up for {call.dtype} on {call.device.type} devices")
    if torch.is_grad_enabled() or torch.is_autocast_enabled(call.device.type):
        return Reason("gradients or autocast are on, as in training")
    modes = torch.overrides._get_current_function_mode_stack() if torch._C._len_torch_function_stack() else []
    if torch._C._len_torch_dispatch_stack() or any(not isinstance(mode, DeviceContext) for mode in modes):
        return Reason("another node intercepts torch's operations", Cause.FOREIGN_CODE)
    if call.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return Reason("the model is being captured in another CUDA graph")
    return None
