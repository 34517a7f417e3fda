"""How a call is made, and what follows a failure, as tables."""

import pytest
import torch
from comfyui_quickstep.compile.runtime.memory import Tier
from comfyui_quickstep.compile.runtime.plan import Facts, choose_plan
from comfyui_quickstep.compile.runtime.recovery import Action, Failure, Progress, Scope, choose_action, choose_scope
from comfyui_quickstep.compile.utils.outcome import (
    Cause,
    DoesNotFit,
    PageFaultRefused,
    Reason,
    StaleTwin,
    Unchecked,
    Unsupported,
)

DERIVED, GRAPHS, KERNELS, PLAIN = Tier.DERIVED_WEIGHTS, Tier.GRAPHS, Tier.KERNELS, Tier.PLAIN
MEMORY, FAULT, OTHER = (Reason("", cause) for cause in (Cause.MEMORY, Cause.FAULT, Cause.UNSUPPORTED))


@pytest.mark.parametrize(
    ("facts", "tier", "features", "note"),
    [
        ({}, DERIVED, {"derived", "use_graph"}, None),
        ({"fits_all_sizes": GRAPHS}, DERIVED, {"use_graph"}, None),
        ({"fits": GRAPHS}, GRAPHS, {"use_graph"}, "memory is short, so no rearranged weights are kept"),
        ({"fits": KERNELS}, KERNELS, set(), "memory is short, so there is no CUDA graph"),
        ({"slower": {DERIVED}}, GRAPHS, {"use_graph"}, "no rearranged weights are kept, since the full speed-up"),
        ({"slower": {GRAPHS}, "fits": GRAPHS}, KERNELS, set(), "there is no CUDA graph, since the full speed-up"),
        ({"slower": {DERIVED}, "fits": KERNELS}, KERNELS, set(), "memory is short"),
        ({"slower": {KERNELS}}, DERIVED, {"derived", "use_graph"}, None),
        ({"wants_graph": False}, DERIVED, {"derived"}, None),
        ({"why_no_graph": "a flag"}, DERIVED, {"derived", "why_no_graph"}, None),
        ({"why_no_graph": "a flag", "wants_graph": False}, DERIVED, {"derived"}, None),
        ({"is_streaming": True, "fits": PLAIN}, KERNELS, set(), "the model does not fit"),
    ],
)
def test_the_plan(facts, tier, features, note):
    plan = choose_plan(Facts(**facts))
    assert plan.tier is tier
    assert {name for name in ("derived", "use_graph", "why_no_graph") if getattr(plan, name)} == features
    assert [each.words.startswith(note) for each in plan.notes] == [True] * (note is not None)


@pytest.mark.parametrize(
    ("facts", "error"),
    [
        ({"fits": PLAIN}, DoesNotFit),
        ({"slower": {DERIVED, GRAPHS, KERNELS}}, Unsupported),
        ({"slower": {KERNELS}, "fits": KERNELS}, Unsupported),
        ({"slower": {KERNELS}, "is_streaming": True}, Unsupported),
    ],
)
def test_the_plans_that_leave_the_call_to_the_host(facts, error):
    with pytest.raises(Unsupported) as raised:
        choose_plan(Facts(**facts))
    assert type(raised.value) is error


@pytest.mark.parametrize(
    ("failure", "action", "scope"),
    [
        (Failure(Unsupported, OTHER), Action.RUN_ON_HOST, Scope.CALL),
        (Failure(Unchecked, OTHER), Action.RUN_ON_HOST, Scope.REGION_FOR_THE_RUN),
        (Failure(PageFaultRefused, MEMORY, refusals=2), Action.RETRY, None),
        (Failure(PageFaultRefused, MEMORY, refusals=3, can_stream=True), Action.STREAM, None),
        (Failure(PageFaultRefused, MEMORY, refusals=3), Action.RUN_ON_HOST, Scope.REGION_FOR_THE_RUN),
        (Failure(DoesNotFit, MEMORY, can_stream=True), Action.STREAM, None),
        (Failure(DoesNotFit, MEMORY), Action.RUN_ON_HOST, Scope.REGION_FOR_THE_RUN),
        (Failure(StaleTwin, FAULT), Action.REBUILD, None),
        (Failure(StaleTwin, FAULT, was_rebuilt=True), Action.RUN_ON_HOST, Scope.BACKEND),
        (Failure(torch.OutOfMemoryError, MEMORY, can_stream=True), Action.RUN_ON_HOST, Scope.MODEL_FOR_THE_RUN),
        (Failure(OSError, OTHER), Action.RUN_ON_HOST, Scope.MODEL_FOR_THE_RUN),
        (Failure(RuntimeError, FAULT), Action.RUN_ON_HOST, Scope.BACKEND),
        (Failure(RuntimeError, FAULT, Progress.CHANGED_INPUTS), Action.REPEAT_STEP_ON_HOST, Scope.BACKEND),
        (Failure(ValueError, FAULT, Progress.FOREIGN_CODE_RAN), Action.RAISE, Scope.CALL),
        (Failure(torch.OutOfMemoryError, MEMORY, Progress.FOREIGN_CODE_RAN), Action.RAISE, Scope.MODEL_FOR_THE_RUN),
    ],
)
def test_the_recovery(failure, action, scope):
    assert choose_action(failure) is action
    assert scope is None or choose_scope(failure) is scope
