"""Makes each call on the best path that works, down to ComfyUI's own."""

import logging
import threading
import weakref
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any

import comfy.model_management as management
import torch
from torch import nn

from ..comfyui.host import Cancelled, host_target, refuse_unusual_modes
from ..comfyui.lifetime import when_dropped
from ..comfyui.loans import Reshaped
from ..comfyui.memory import Claim
from ..compilers import BackendError
from ..config.settings import Settings
from ..core.outcome import DOES_NOT_FIT, Obstacle, is_out_of_memory
from ..core.status import HOST, Status, summary
from .call import Call
from .region import FastPath
from .run import Compiled, Run
from .watch import Watch

_OUT_OF_MEMORY = "memory ran out, so this run went on without the speed-up"

logger = logging.getLogger(__name__)
_runners: "weakref.WeakKeyDictionary[nn.Module, dict[torch.device, Runner]]" = weakref.WeakKeyDictionary()
_runners_lock = threading.Lock()


def make_call(call: Call, compiled: Compiled, run: Run) -> Any:
    """State belongs to the running module and device, so it outlives LoRA changes and our node."""
    with _runners_lock:
        by_device = _runners.setdefault(call.module, {})
        if (runner := by_device.get(call.device)) is None:
            runner = by_device[call.device] = Runner(call.device)
            when_dropped(call.module, call.patcher, partial(_close, by_device, call.device))
    return runner(call, compiled, run)


def _close(by_device: dict[torch.device, "Runner"], device: torch.device) -> None:
    if (runner := by_device.pop(device, None)) is not None:
        runner.close()


@dataclass(frozen=True)
class _Failure:
    note: str
    lasting: bool
    """Whether the back end is to blame, and not the memory or the patches of this run."""


class Runner:
    def __init__(self, device: torch.device) -> None:
        self._claim = Claim(device, self.release)
        self._watch: Watch | None = None
        self._path: FastPath | None = None
        self._purpose: Hashable = None
        self._unsupported: str | None = None
        self._dropped: dict[Hashable, dict[str, str]] = defaultdict(dict)
        """For each purpose, the back ends that failed and what to tell the user."""
        self._given_up: str | None = None
        """Why the rest of this run stays on the host."""
        self._busy = False

    def __call__(self, call: Call, compiled: Compiled, run: Run) -> Any:
        management.throw_exception_if_processing_interrupted()
        run.join(self)
        status, failure, fitted = compiled.status, None, self._given_up != DOES_NOT_FIT
        try:
            self._busy = True
            return self._fast(call, compiled)
        except Obstacle as obstacle:
            status.note(str(obstacle))
            if str(obstacle) == DOES_NOT_FIT:
                self._given_up = DOES_NOT_FIT
        except (Cancelled, management.InterruptProcessingException):
            raise management.InterruptProcessingException from None
        except Exception as error:
            failure = self._diagnose(error, call)
        finally:
            self._busy = False
        # Outside the handler, so that the failed attempt's tensors are freed first.
        if failure is not None or (fitted and self._given_up == DOES_NOT_FIT):
            self.release()
        self.give_back()
        result = call.fall_back()
        # Had the host failed too, the input would be at fault, and nothing would be dropped.
        if failure is not None:
            self._record(failure, status)
            if call.patches is not None:
                status.note("patches may have run twice in one step; queue again if one of them counts its calls")
        status.count(HOST)
        return result

    def give_back(self) -> None:
        if self._path is not None and not self._busy:
            self._path.give_back()

    def end_run(self) -> None:
        self._given_up = None
        if self._path is not None:
            self._path.end_run()
            self._claim.keep(self._path.held_bytes)

    def release(self) -> None:
        if self._path is not None and not self._busy:
            self._path.release()

    def close(self) -> None:
        self.release()
        self._claim.retire()
        self._path = self._watch = None

    def _fast(self, call: Call, compiled: Compiled) -> Any:
        if self._given_up is not None:
            raise Obstacle(self._given_up)
        refuse_unusual_modes(call.dtype, call.device)
        try:
            return self._current_path(call, compiled.settings, compiled.status)(call, compiled.status)
        except Reshaped:
            self._discard("a patch resized a layer", compiled.status)
            return self._current_path(call, compiled.settings, compiled.status)(call, compiled.status)

    def _current_path(self, call: Call, settings: Settings, status: Status) -> FastPath:
        if self._watch is None or not self._watch.still_holds(Run.sampling):
            self._discard("the model's layers changed", status)
            self._watch = Watch(call.module, call.family.functions)
            self._watch.refuse_intrusions(Run.sampling)
        purpose = (settings, call.dtype, torch.is_inference_mode_enabled())
        if purpose != self._purpose:
            self._discard("the settings changed", status)
            self._purpose = purpose
        if self._path is None and self._unsupported is None:
            try:
                self._path = self._first_that_builds(call, settings, status)
            except Obstacle as obstacle:
                self._unsupported = str(obstacle)
        for note in self._dropped[purpose].values():
            status.note(note)
        if self._path is None:
            raise Obstacle(self._unsupported)
        for note in self._path.backend.notes():
            status.note(note)
        return self._path

    def _first_that_builds(self, call: Call, settings: Settings, status: Status) -> FastPath:
        target = host_target(settings, call.dtype, call.device)
        dropped = self._dropped[self._purpose]
        for backend in call.family.backends(settings, call.device):
            if backend.name not in dropped:
                try:
                    return FastPath(backend(target), call, status)
                except BackendError as error:
                    logger.warning("Quickstep: %s", error, exc_info=error.__cause__)
                    dropped[backend.name] = str(error)
        raise Obstacle("no back end is left to try until ComfyUI restarts")

    def _discard(self, why: str, status: Status) -> None:
        if self._path is not None:
            self._path.release()
            status.note(f"rebuilt because {why}")
        self._path = self._unsupported = None

    def _diagnose(self, error: Exception, call: Call) -> _Failure:
        if is_out_of_memory(error):
            if self._path is not None:
                self._path.ran_short(by_our_estimate=True)
            return _Failure(_OUT_OF_MEMORY, lasting=False)
        logger.warning("Quickstep: the fast path failed, so ComfyUI's own runs.", exc_info=error)
        if isinstance(error, BackendError):
            return _Failure(str(error), lasting=True)
        if call.patches is not None:
            return _Failure(f"a patch failed on the fast path ({summary(error)})", lasting=False)
        return _Failure(f"a fast path failed and is off ({summary(error)}); the console has details", lasting=True)

    def _record(self, failure: _Failure, status: Status) -> None:
        status.note(failure.note)
        if failure.lasting and self._path is not None:
            self._dropped[self._purpose][self._path.backend.name] = failure.note
            self._path = None
        else:
            self._given_up = failure.note
