"""The one policy: each region of a model takes the best route that works, down to the host's own forward."""

import logging
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from ..config.settings import Settings
from ..config.target import Target
from ..status.status import summary
from ..utils.outcome import (
    PLAIN,
    BackendError,
    Cause,
    Diverged,
    DoesNotFit,
    Reason,
    StaleTwin,
    Unchecked,
    Unsupported,
    is_out_of_memory,
)
from .call import Call, Host
from .fast_path import FastPath, SharedKindState
from .guards import ModuleGuards
from .run import NodeState, Run, Step
from .slowdown import Stopwatch

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_MOST_CHANGES = 3
_OUT_OF_MEMORY = Reason("memory ran out, so this run went on without the speed-up", Cause.MEMORY)

logger = logging.getLogger(__name__)

RunRegion = Callable[[Call], Any]


@dataclass
class _Region:
    watch: ModuleGuards
    path: FastPath | None = None
    unsupported: Reason | None = None
    """Why it has no path, until it changes."""
    given_up: Reason | None = None
    """Why it stays plain for the rest of this run."""
    changes: int = 0
    """In this run."""


class _InputsSpoiled(BaseException):
    """Ends a step that must be repeated. Not an `Exception`, so that no handler in the model's forward swallows it."""


class Runner:
    """Serves one model on one device."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._regions: dict[str, _Region] = {}
        self._purpose: Hashable = None
        self._records: dict[Hashable, dict[Hashable, SharedKindState]] = defaultdict(
            lambda: defaultdict(SharedKindState)
        )
        """By purpose, and by kind of region."""
        self._given_up: Reason | None = None
        """Why all regions stay plain for the rest of this run."""
        self._lock = threading.Lock()
        """Held while a twin is in use."""
        self._at_work: tuple[int, FastPath, Call] | None = None

    def __call__(self, call: Call, node: NodeState) -> Any:
        """Makes the call of a model that is one region."""
        return self.step(lambda run_region: run_region(call), node)

    def step(self, model: Callable[[RunRegion], Any], node: NodeState, repeatable: bool = False) -> Any:
        """`model` makes one call of the whole model, and hands each region's call to the function that it is given."""
        step, record_failure = Step(node, repeatable), None
        preparing = step.status.seconds
        with Run() if node.run is None else nullcontext(node.run) as run:
            run.participants[self] = None
            try:
                result = model(partial(self._run_region, step))
            except _InputsSpoiled as spoiled:
                (record_failure,) = spoiled.args
            except BaseException:
                if step.status.seconds > preparing or not step.status.routes:
                    step.status.stop()
                raise
            finally:
                step.leave_compilers()
            self._host.recording.after_step()
            if record_failure is not None:
                step.routes = Counter([PLAIN])
                result = model(lambda call: call.fall_back())
                record_failure()
        step.status.held_bytes = self.held_bytes
        step.finish()
        return result

    def release_weights(self) -> None:
        with self._idle_paths() as paths:
            for path in paths:
                path.binder.release_weights()

    def end_run(self) -> None:
        with self._idle_paths() as paths:
            self._given_up = None
            for region in self._regions.values():
                region.given_up, region.changes = None, 0
            for path in paths:
                path.end_run()
        if paths:
            self._host.keep(self.held_bytes)

    def release(self) -> None:
        """Free all GPU memory. The next call takes it again."""
        with self._idle_paths() as paths:
            for path in paths:
                path.release()

    def close(self) -> None:
        self.release()
        self._regions = {}

    def is_ready_for(self, settings: Settings) -> bool:
        has_checked = any(region.path and region.path.record.checked for region in list(self._regions.values()))
        return has_checked and isinstance(self._purpose, tuple) and self._purpose[0] == settings

    @property
    def held_bytes(self) -> int:
        return sum(region.path.held_bytes for region in self._regions.values() if region.path)

    @contextmanager
    def _idle_paths(self) -> Iterator[list[FastPath]]:
        """None while one is in use."""
        is_idle = self._lock.acquire(blocking=False)
        try:
            yield [region.path for region in self._regions.values() if region.path and is_idle]
        finally:
            if is_idle:
                self._lock.release()

    def _run_region(self, step: Step, call: Call) -> Any:
        self._host.poll_cancel()
        if not self._lock.acquire(blocking=False):
            return self._beside_the_twin(step, call)
        failure: Reason | None = None
        try:
            if (region := self._regions.get(call.place)) is None:
                region = self._regions[call.place] = _Region(
                    ModuleGuards(self._host.rules, call.part.functions, call.part.calls_out)
                )
            try:
                return self._fast(step, call, region)
            except Unsupported as obstacle:
                step.status.note(*obstacle.reason)
                to_release = [region] if isinstance(obstacle, DoesNotFit) else []
                if isinstance(obstacle, DoesNotFit | Unchecked) or call.journal is not None:
                    region.given_up = obstacle.reason
                if isinstance(obstacle, Diverged) and step.restore_inputs is not None:
                    step.restore_inputs()
                step.repeatable &= obstacle.reason.cause is not Cause.FOREIGN_CODE
            except self._host.cancellations:
                raise
            except Exception as error:
                self._host.recording.end_early()  # While its tensors live. A shortage may have broken it too.
                failure = self._diagnose(error, call, region)
                to_release = list(self._regions.values()) if failure.cause is Cause.MEMORY else [region]
            # Outside the handler, so that the failed attempt's tensors are freed first.
            for path in filter(None, (each.path for each in to_release)):
                path.release()
            if region.path is not None:
                region.path.binder.release_weights()
        finally:
            self._at_work = None
            self._lock.release()
        return self._plain(step, call) if failure is None else self._after_a_failure(step, call, region, failure)

    def _plain(self, step: Step, call: Call) -> Any:
        step.routes[PLAIN] += 1
        return call.fall_back()

    def _beside_the_twin(self, step: Step, call: Call) -> Any:
        """A patch or another thread calls the model while its twin is at work."""
        step.status.note("the model is called again while it runs, and that call is plain", Cause.FOREIGN_CODE)
        result = self._plain(step, call)
        if (at_work := self._at_work) is not None and at_work[0] == threading.get_ident():
            try:
                at_work[1].binder.bind(at_work[2])  # In older hosts a pin is a flag, which that call has cleared.
            except DoesNotFit as error:
                raise torch.OutOfMemoryError from error
        return result

    def _after_a_failure(self, step: Step, call: Call, region: _Region, failure: Reason) -> Any:
        """Had the host failed too, the input would be at fault. So nothing is dropped before it has succeeded."""

        def record() -> None:
            step.status.note(*failure)
            if call.patches is not None:
                step.status.note("patches may have run twice in one step; queue again if one of them counts its calls")
            if failure.cause is not Cause.FAULT:
                self._given_up = failure
            elif region.path is None:
                region.unsupported = failure
            else:
                region.path.record.dropped[region.path.compiler.route] = failure

        step.leave_compilers()
        if step.restore_inputs is None:
            if region.path is not None:
                region.path.binder.abandon_step()
            raise _InputsSpoiled(record)
        step.restore_inputs()
        result = self._plain(step, call)
        record()
        return result

    def _fast(self, step: Step, call: Call, region: _Region) -> Any:
        step.restore_inputs = _leave_inputs
        if reason := self._given_up or region.given_up or _unusual_mode(call):
            raise Unsupported(*reason)
        step.stopwatch = step.stopwatch or Stopwatch(call.device)
        self._look(step, call, region)
        try:
            result, route = self._path(step, call, region)(call, step)
        except StaleTwin as outdated:
            self._discard(region, step, str(outdated) or "a weight's shape or format changed")
            result, route = self._path(step, call, region)(call, step)
        step.restore_inputs = _leave_inputs
        step.routes[route] += 1
        return result

    def _look(self, step: Step, call: Call, region: _Region) -> None:
        purpose = (step.settings, call.dtype, torch.is_inference_mode_enabled())
        if purpose != self._purpose:
            for each in self._regions.values():
                self._discard(each, step, "the settings changed")
            self._purpose = purpose
        if region.watch.has_changed(call.module) and (region.path or region.unsupported):
            self._discard(region, step, "the model's layers changed")
            for record in self._records[purpose].values():  # What failed before may work now.
                record.dropped.clear()
            region.changes += 1
            if region.changes > _MOST_CHANGES:
                region.given_up = Reason("another node changes the model's settings at every step", Cause.FOREIGN_CODE)
                raise Unsupported(*region.given_up)

    def _path(self, step: Step, call: Call, region: _Region) -> FastPath:
        records = self._records[self._purpose]
        if region.path is not None and region.path.compiler.route in region.path.record.dropped:
            region.path.release()
            region.path = None
        if region.path is None and region.unsupported is None:
            try:
                region.path = self._first_that_builds(step, call, region.watch, records)
            except Unsupported as obstacle:
                region.unsupported = obstacle.reason
        for record in records.values():
            for reason in record.dropped.values():
                step.status.note(*reason)
        if region.path is None:
            assert region.unsupported is not None
            raise Unsupported(*region.unsupported)
        step.introduce(region.path.compiler)
        self._at_work = (threading.get_ident(), region.path, call)
        return region.path

    def _first_that_builds(
        self, step: Step, call: Call, watch: ModuleGuards, records: dict[Hashable, SharedKindState]
    ) -> FastPath:
        host = self._host
        host.recording.end_early()
        target = Target(
            step.settings,
            call.dtype,
            call.device,
            host.cache,
            host.poll_cancel,
            host.cancellations,
            before_build=host.recording.end_early,
        )
        reason = Reason("no back end can run here")
        for compiler in call.part.compilers(step.settings, call.device):
            dropped = records[None].dropped
            try:
                if compiler.route not in dropped:
                    path = FastPath(compiler(target), call, host, watch, records.__getitem__)
                    if compiler.route not in (dropped := path.record.dropped):
                        path.kit.ops.build(step.status)
                        return path
            except BackendError as error:
                logger.warning("Quickstep: %s", error, exc_info=error.__cause__)
                dropped[compiler.route] = Reason(str(error), Cause.FAULT)
            reason = dropped[compiler.route]
        raise Unsupported(*reason)

    def _discard(self, region: _Region, step: Step, why: str) -> None:
        if region.path is not None:
            region.path.release()
            if id(region.path.record) not in step.checked_anew:  # Once for all the blocks of a kind.
                step.checked_anew.add(id(region.path.record))
                region.path.record.checked.clear()
            step.status.note(f"rebuilt because {why}")
        region.path = region.unsupported = None

    def _diagnose(self, error: Exception, call: Call, region: _Region) -> Reason:
        if is_out_of_memory(error):
            if region.path is not None:
                region.path.ran_short(call, by_our_estimate=True)
            return _OUT_OF_MEMORY
        logger.warning("Quickstep: the fast path failed, so the plain one runs.", exc_info=error)
        if self._host.cache.could_not_take(error):
            return Reason("a build could not be written, as on a full disk; the next run tries again")
        known = str(error) if isinstance(error, BackendError) else region.path and region.path.compiler.explain(error)
        if not known and call.patches is not None:
            return Reason(f"a patch failed on the fast path ({summary(error)})", Cause.FOREIGN_CODE)
        return Reason(
            known or f"a fast path failed and is off ({summary(error)}); the console has details", Cause.FAULT
        )


def _leave_inputs() -> None: ...


def _unusual_mode(call: Call) -> Reason | None:
    if call.device.type not in ("cuda", "cpu") or call.dtype not in _DTYPES:
        return Reason(f"there is no speed-up for {call.dtype} on {call.device.type} devices")
    if torch.is_grad_enabled() or torch.is_autocast_enabled(call.device.type):
        return Reason("gradients or autocast are on, as in training")
    if call.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return Reason("the model is being captured in another CUDA graph")
    return None
