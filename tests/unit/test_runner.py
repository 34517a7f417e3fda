"""The Runner's policy, on toy models and with no host."""

import copy
import threading
from dataclasses import dataclass, field, replace

import cpu_graphs
import pytest
import torch
from comfyui_quickstep.compile.backends import Backend
from comfyui_quickstep.compile.cache.store import Cache
from comfyui_quickstep.compile.config.settings import Settings
from comfyui_quickstep.compile.modeling.pieces import TracedPiece
from comfyui_quickstep.compile.runtime.binder import Binding, WeightBinder
from comfyui_quickstep.compile.runtime.call import Call, Twin
from comfyui_quickstep.compile.runtime.cuda_graphs import cache as pieces
from comfyui_quickstep.compile.runtime.cuda_graphs import graphs
from comfyui_quickstep.compile.runtime.foreign_code import GuardRules
from comfyui_quickstep.compile.runtime.host import Host
from comfyui_quickstep.compile.runtime.run import NodeState, Run
from comfyui_quickstep.compile.runtime.runner import Runner
from comfyui_quickstep.compile.runtime.self_check import InputBackup
from comfyui_quickstep.compile.status.status import Status
from comfyui_quickstep.compile.utils.outcome import Cause, DoesNotFit, PageFaultRefused, Route, StaleTwin, Unsupported
from torch import nn

CPU = torch.device("cpu")
GRAPH, KERNELS, PLAIN = "best+graph", "best", "host"
DRIVER_FULL = RuntimeError("CUDA error: out of memory")


class Best(Backend):
    route = Route("best", "Best")


class Block(nn.Module):
    """It works in place, as a transformer's do."""

    def __init__(self):
        super().__init__()
        self.linear, self.gain = nn.Linear(4, 4), 1.0

    def branch(self, tokens):
        return self.linear(tokens) * self.gain

    def forward(self, tokens):
        return tokens.add_(self.branch(tokens))


@dataclass
class Pager(WeightBinder):
    refusals: list = field(default_factory=list)
    spare: float = 1e9
    held: bool = False
    lifted: int = 0
    moves: int = 0
    why_no_graph: str | None = None

    def bind(self, call):
        if self.refusals:
            raise self.refusals.pop(0)
        self.held = True
        return Binding(address_epoch=self.moves, why_no_graph=self.why_no_graph)

    def unbind(self):
        self.held = False

    def prioritize(self):
        self.lifted += 1

    def spare_bytes(self, call):
        return self.spare


class ToyHost(Host):
    def __init__(self, folder):
        super().__init__(Cache(folder), GuardRules((f"{__name__}.",)))
        self.kept = []

    def report_held(self, held_bytes):
        self.kept.append(held_bytes)


@dataclass(frozen=True, kw_only=True)
class WholeCall(Call):
    owner: "Model"
    patch: object = None

    def backends(self, settings):
        return [Best, Backend]

    def build_twin(self, kit):
        self.owner.twins += 1
        if self.owner.refusal:
            raise Unsupported(self.owner.refusal)
        return Twin(copy.deepcopy(self.module), self.owner.pager, kind="block" if self.is_a_block else None)

    def patch_names(self):
        return ["patch"] * (self.patch is not None)

    def sample_for_check(self):
        return self if self.patch is None else replace(self, patch=None)

    def run_twin(self, model, inputs, pieces):
        if self.patch is not None:
            pieces.before_foreign_code()
            self.patch(inputs)
        return self.owner.with_faults(model, inputs.clone())

    def run_reference(self, inputs):
        return self.module(inputs if self.is_a_block else inputs.clone())

    def run_host(self):
        return self.run_reference(self.inputs)


class BlockCall(WholeCall):
    is_a_block = True

    def run_twin(self, model, inputs, pieces):
        def run(tokens):
            return [self.owner.with_faults(model, tokens)]

        piece = vars(model).setdefault("pieces", {}).setdefault(self.owner.code, TracedPiece(run, run, (0,), True))
        return pieces.run_traced(piece, [inputs])[0]


class Model:
    """Blocks in a row, as one region or as one region each. `faults` take the place of the next results."""

    def __init__(self, folder, by_block):
        self.module, self.by_block = nn.Sequential(*(Block() for _ in range(4))), by_block
        self.pager, self.faults, self.twins, self.code = Pager(), [], 0, "first build"
        self.patch, self.refusal, self.working_bytes = None, None, 100
        self.host = ToyHost(folder)
        self.runner = Runner(self.host)
        self.compiled = NodeState(Settings(), Status())
        self.status = self.compiled.status

    def with_faults(self, twin, tokens):
        assert self.pager.held
        result = twin(tokens)
        fault = self.faults.pop(0) if self.faults else None
        if isinstance(fault, Exception):
            raise fault
        return result if fault is None else fault(result)

    def call(self, module, tokens, place=""):
        fields = {"dtype": torch.float32, "device": CPU, "working_bytes": self.working_bytes, "patch": self.patch}
        return (BlockCall if self.by_block else WholeCall)(
            module=module, inputs=tokens, place=place, owner=self, **fields
        )

    def forward(self, tokens, repeatable=True):
        def blocks(run_region):
            result = tokens.clone()
            for place, block in enumerate(self.module):
                result = run_region(self.call(block, result, str(place)))
            return result

        if self.by_block:
            return self.runner.step(blocks, self.compiled, InputBackup(()) if repeatable else None)
        return self.runner.run(self.call(self.module, tokens), self.compiled)

    def run(self, steps=3, sizes=(2,), between=lambda step: None, **options):
        """The calls by route. Every result is the plain one."""
        self.status.begin()
        with torch.no_grad(), Run() as run, self.compiled.within(run):
            for step in range(steps):
                between(step)
                for size in sizes:
                    tokens = torch.randn(size, 4)
                    torch.testing.assert_close(self.forward(tokens, **options), self.module(tokens.clone()))
                    assert not self.pager.held
        return dict(self.status.calls)

    @property
    def causes(self):
        return {reason.cause for reason in self.status.reasons} - {Cause.REMARK}


@pytest.fixture(autouse=True)
def _graphs(monkeypatch):
    with cpu_graphs.replay_on_the_cpu(monkeypatch, "comfyui_quickstep"):
        yield


@pytest.fixture
def whole(tmp_path):
    return Model(tmp_path, by_block=False)


@pytest.fixture
def blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "waits_for_python", lambda _: False)
    return Model(tmp_path, by_block=True)


@pytest.fixture(params=["whole", "blocks"])
def either(request):
    model = request.getfixturevalue(request.param)
    model.compiled.settings = Settings(cuda_graphs=False)
    return model


def test_each_size_is_captured_once_and_checked_never_again(whole):
    assert whole.run(sizes=(2, 3)) == {GRAPH: 6} and (whole.status.captures, whole.status.checks) == (2, 1)
    assert whole.run(sizes=(3, 2)) == {GRAPH: 6} and (whole.status.captures, whole.status.checks) == (0, 0)
    assert whole.twins == 1 and whole.host.kept == [100, 100]


def test_a_run_with_too_many_sizes_captures_no_more(whole):
    assert whole.run(2, range(1, 11)) == {GRAPH: 16, KERNELS: 4} and whole.status.captures == 8


def test_moved_weights_are_captured_again(whole):
    whole.run(between=lambda step: setattr(whole.pager, "moves", step > 0))
    assert whole.status.captures == 2 and "moved the weights" in whole.status.line()


def test_a_replay_that_differs_ends_graphs_and_nothing_else(whole):
    whole.faults = [None, None, torch.neg]
    assert whole.run() == whole.run() == {KERNELS: 3} and "its replay gave" in whole.status.line()


def test_no_graph_holds_a_patch(whole):
    whole.patch = len
    assert whole.run() == {KERNELS: 3} and whole.status.captures == 0


@pytest.mark.parametrize(("spare", "route"), [(250, GRAPH), (249, KERNELS), (149, PLAIN)])
def test_speed_gives_way_to_memory_and_comes_back(whole, spare, route):
    whole.pager.spare = spare
    assert whole.run() == {route: 3} and whole.causes == (set() if route == GRAPH else {Cause.MEMORY})
    whole.pager.spare = 250
    assert whole.run() == {GRAPH: 3}


@pytest.mark.parametrize(("refusals", "route"), [(2, GRAPH), (3, PLAIN)])
def test_refused_weights_are_asked_for_three_times_in_a_run(whole, refusals, route):
    whole.pager.refusals = [PageFaultRefused() for _ in range(refusals)]
    assert whole.run() == {route: 3} and whole.pager.lifted == refusals
    assert whole.run() == {GRAPH: 3}


def test_running_out_doubles_the_estimate_for_some_runs(whole):
    whole.pager.spare, whole.faults = 300, [DRIVER_FULL]
    assert [next(iter(whole.run(1))) for _ in range(7)] == [PLAIN, *[KERNELS] * 4, GRAPH, GRAPH]


@pytest.mark.parametrize("error", [torch.OutOfMemoryError(), DRIVER_FULL, RuntimeError("CUBLAS_STATUS_ALLOC_FAILED")])
def test_a_shortage_costs_one_run(either, error):
    either.run()
    either.faults = [error]
    assert either.run() == {PLAIN: 3} and either.causes == {Cause.MEMORY}
    assert either.run() == {KERNELS: 3} and not either.causes


@pytest.mark.parametrize("fault", [torch.neg, lambda result: result * torch.nan, ValueError("a bug")])
def test_a_faulty_compiler_is_dropped_for_the_next(either, fault):
    either.faults = [fault]
    assert either.run().keys() == {PLAIN, "torch"} and either.causes == {Cause.FAULT}
    assert either.run() == {"torch": 3} and either.causes == {Cause.FAULT}


def test_what_cannot_be_checked_is_not_used(either):
    with torch.no_grad():
        assert either.forward(torch.full((2, 4), torch.nan)).isnan().all()
    assert (either.status.calls, either.status.checks) == ({PLAIN: 1}, 0)
    assert either.run() == {KERNELS: 3} and either.status.checks == 1


def test_a_resized_weight_rebuilds_the_twin_within_the_call(whole):
    whole.run()
    whole.pager.refusals = [StaleTwin()]
    assert whole.run() == {GRAPH: 3} and (whole.twins, whole.status.checks) == (2, 1)


def test_a_refusal_is_decided_once(either):
    either.refusal = "unknown layer"
    assert either.run() == either.run() == {PLAIN: 3} and either.twins == (4 if either.by_block else 1)


def test_a_changed_setting_is_followed_and_checked(either):
    assert either.run(between=lambda step: setattr(either.module[2], "gain", -1.0 if step else 1.0)) == {KERNELS: 3}
    assert either.status.checks == 2


def test_a_setting_that_changes_at_every_step_ends_the_rebuilding_for_that_run(whole):
    assert whole.run(9, between=lambda step: setattr(whole.module[2], "gain", step)) == {GRAPH: 4, PLAIN: 5}
    assert whole.twins == 4 and whole.run() == {GRAPH: 3}


def foreign(source):
    """A function of another pack's."""
    return eval(source, {"__name__": "another_pack"})


CHANGES = {
    "class": lambda block, patch: patch.setattr(
        block, "__class__", type("Loud", (Block,), {"branch": foreign("lambda self, tokens: tokens * 3")})
    ),
    "method": lambda block, patch: patch.setattr(block, "branch", foreign("lambda tokens: tokens * 3"), raising=False),
    "hook": lambda block, patch: patch.setitem(block._forward_hooks, 0, lambda *seen: -seen[2]),
}


@pytest.mark.parametrize("change", CHANGES)
def test_foreign_code_for_one_step_is_run_and_costs_no_rebuild(either, change):
    with pytest.MonkeyPatch.context() as patch:
        calls = either.run(between=lambda step: CHANGES[change](either.module[1], patch) if step == 1 else patch.undo())
    assert calls == {KERNELS: 3 if either.by_block else 2, PLAIN: 1} and either.causes == {Cause.FOREIGN_CODE}
    assert (either.status.checks, "1 of 4 blocks plain" in either.status.line()) == (1, either.by_block)


def test_a_replaced_helper_of_a_class_counts_and_an_added_one_does_not(either, monkeypatch):
    monkeypatch.setattr(nn.Linear, "smart_" + "helper", foreign("lambda self: 1"), raising=False)
    assert either.run() == {KERNELS: 3}
    monkeypatch.setattr(Block, "branch", foreign("lambda self, tokens: tokens"))
    assert either.run() == {PLAIN: 3} and "Block.branch is replaced" in either.status.line()


@pytest.mark.parametrize("in_a_thread", [False, True])
def test_a_second_call_never_shares_the_twin(whole, in_a_thread):
    def again():
        with torch.no_grad():
            whole.forward(torch.ones(5, 4))

    def patch(tokens):
        entries.append(len(tokens))
        other = threading.Thread(target=again)
        (other.start(), other.join()) if in_a_thread else again()

    whole.patch, entries = patch, []
    assert whole.run() == {KERNELS: 3, PLAIN: 3} and entries == [2] * 3


@pytest.mark.parametrize("repeatable", [True, False])
def test_a_block_that_fails_after_changing_its_input_spoils_nothing(blocks, repeatable):
    blocks.run()
    blocks.faults = [None, None, DRIVER_FULL]
    assert blocks.run(1, repeatable=repeatable) == ({PLAIN: 1} if repeatable else {KERNELS: 1, PLAIN: 1})


def test_a_block_that_does_not_fit_leaves_the_others_fast(blocks):
    blocks.pager.refusals = [DoesNotFit()]
    assert blocks.run() == {KERNELS: 3, PLAIN: 3} and "1 of 4 blocks plain" in blocks.status.line()
    assert blocks.run() == {KERNELS: 3}


@pytest.fixture
def replaying(blocks, monkeypatch):
    """Blocks whose Python is the wait. Returns how many of the next run's calls are replays."""
    monkeypatch.setattr(pieces, "waits_for_python", lambda _: True)
    blocks.run()
    return lambda **options: blocks.run(**options) and blocks.status.piece_replays


def test_each_block_replays_the_piece_that_its_guards_have_chosen(blocks, replaying):
    assert replaying() == 3 * 4
    blocks.code = "another build"
    assert replaying() == 2 * 4, "the first step captures"


def test_blocks_do_not_replay_over_unsteady_weights(blocks, replaying):
    assert replaying(repeatable=False) == 3 * 4
    blocks.pager.why_no_graph = "the weights move"
    assert replaying() == 0


def test_block_graphs_need_room_and_all_go_when_memory_runs_out(blocks, replaying, monkeypatch):
    assert replaying() and blocks.runner.held_bytes
    blocks.faults = [DRIVER_FULL]
    assert blocks.run() == {PLAIN: 3} and not blocks.runner.held_bytes
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (1000, 2**40))
    assert replaying() == 0


def test_without_an_estimate_a_size_that_ran_out_is_tried_again_later(whole):
    whole.working_bytes = None
    whole.faults = [DRIVER_FULL] * 2
    routes = [next(iter(whole.run(1))) for _ in range(104)]
    assert set(routes[:100]) == {PLAIN} and routes[-1] == GRAPH


def test_blocks_that_keep_the_gpu_busy_get_no_graphs(blocks, monkeypatch):
    monkeypatch.setattr(graphs.Graphs, "record", None)
    assert blocks.run(8) == {KERNELS: 8} and blocks.runner.held_bytes == 0


def test_python_is_the_wait_unless_the_gpu_lags_in_every_trial():
    assert pieces.waits_for_python([(2.0, 9.0), (2.0, 0.5), (3.0, 9.0)])
    assert not pieces.waits_for_python([(90.0, 9.0), (2.0, 9.0), (2.0, 1.5)])
