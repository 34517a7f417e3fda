"""When something breaks, the picture still comes, and the node says what happened."""

import copy
import sys

import comfy.cli_args
import comfy.model_management as management
import comfy.sample
import pytest
import torch
from changes import controlnet, lora
from hosting import ON_GPU, REPLAYED, TOLERANCE, Setup, assert_matches, error, in_prompt, load_unet, loaded, node
from safetensors.torch import load_file

WITHOUT_KERNELS = "torch+graph" if ON_GPU else "torch"


@pytest.fixture
def plain():
    return Setup.of(load_unet())


def break_fused(monkeypatch, fault):
    """Pass each result of the fused back end's residual sums through `fault`."""
    toolkit, fused = loaded("compile.modeling.toolkit").Toolkit, loaded("compile.ops.fused").FusedOperations
    working = toolkit.add_branch

    def add_branch(kit, *inputs):
        return fault(working(kit, *inputs)) if isinstance(kit.ops, fused) else working(kit, *inputs)

    monkeypatch.setattr(toolkit, "add_branch", add_branch)


def raises(exception):
    def fault(*_, **__):
        raise exception

    return fault


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (lambda result: result * 3, "off in its self-check"),
        (lambda result: result * float("nan"), "not finite"),
        (raises(RuntimeError("no kernel image")), "no kernel image"),
    ],
    ids=["wrong", "not finite", "crashes"],
)
def test_a_faulty_back_end_is_dropped_for_the_next_best(plain, monkeypatch, fault, words):
    break_fused(monkeypatch, fault)
    plain = controlnet(plain)
    fast = plain.compiled()
    assert_matches(fast, plain, ["host", WITHOUT_KERNELS])
    assert fast.status.calls["host"] == 1 and words in fast.status.line()
    assert_matches(fast, plain, [WITHOUT_KERNELS])
    assert words in fast.status.line()


def test_the_self_check_never_runs_a_patch(plain):
    def counted(setup, calls):
        model = setup.model.clone()
        model.set_model_input_block_patch(lambda image, options: calls.append(options["block"]) or image)
        return setup.but(model=model)

    ours, theirs = [], []
    fast = counted(plain.compiled(), ours)
    assert_matches(fast, counted(plain, theirs), ["fused"])
    assert fast.status.checks == 1 and ours == theirs


@pytest.mark.gpu
def test_a_faster_kernel_with_another_result_never_wins(tmp_path):
    def slow(values):
        return sum(values for _ in range(8)) / 8

    cache, values = loaded("compile.cache.store").Cache(tmp_path), torch.ones(2**22, device="cuda")
    fastest = loaded("compile.ops.tuning").Autotuner("copy", {"slow": slow, "wrong": torch.neg}, cache)
    assert fastest("any", values).equal(values)


@pytest.mark.gpu
def test_a_candidate_that_ran_out_of_memory_is_timed_again(tmp_path):
    def candidate(values):
        attempts.append(1)
        if len(attempts) == 1:
            raise RuntimeError("Triton Error [CUDA]: out of memory")
        return values.clone()

    cache, values, attempts = loaded("compile.cache.store").Cache(tmp_path), torch.ones(8, device="cuda"), []
    fastest = loaded("compile.ops.tuning").Autotuner("copy", {"usual": torch.clone, "candidate": candidate}, cache)
    with pytest.raises(RuntimeError, match="out of memory"):
        fastest("any", values)
    assert fastest("any", values).equal(values) and len(attempts) > 1


def test_a_wrapper_can_read_what_the_hosts_forward_leaves_in_the_options(plain):
    def around(executor, *inputs, **named):
        return executor(*inputs, **named) * inputs[5]["original_shape"][1] / 4

    fast = plain.compiled()
    fast.model.add_wrapper_with_key("diffusion_model", "test", around)
    assert_matches(fast, plain)


@pytest.mark.skipif(ON_GPU, reason="there the prebuilt kernels run")
def test_without_triton(plain, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "triton", None)
        fast = plain.compiled(config="")
        result = fast.sample()
    assert fast.paths == {WITHOUT_KERNELS} and "install triton" in fast.status.line()
    assert error(result, plain.sample()) < TOLERANCE


def test_running_out_of_memory_costs_one_run_its_speed(plain, monkeypatch):
    fast = plain.compiled()
    with monkeypatch.context() as patch:
        break_fused(patch, raises(torch.OutOfMemoryError("out of memory")))
        assert_matches(fast, plain, ["host"])
        assert "memory ran out" in fast.status.line()
    assert_matches(fast, plain)


def test_out_of_memory_in_a_build(plain, monkeypatch):
    fast = plain.compiled()
    with monkeypatch.context() as patch:
        patch.setattr(loaded("compile.ops.fused").FusedOperations, "build", raises(torch.OutOfMemoryError("full")))
        assert_matches(fast, plain, ["host"])
    assert_matches(fast, plain)


@pytest.mark.gpu
def test_the_driver_running_out_of_memory_in_a_capture_does_not_end_graphs(plain, monkeypatch):
    fast = plain.compiled()
    with monkeypatch.context() as patch:
        patch.setattr(
            loaded("compile.runtime.cuda_graphs.graphs").Graphs,
            "replay",
            raises(RuntimeError("CUDA error: out of memory")),
        )
        assert_matches(fast, plain, ["host"])
        assert "memory ran out" in fast.status.line()
    assert_matches(fast, plain)


@pytest.mark.skipif(sys.platform == "win32", reason="counts page faults")
def test_inner_calls_map_no_memory_however_deep_the_stack_is(plain):
    import resource

    def faults_at(depth):
        if depth:
            return faults_at(depth - 1)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        for _ in range(2000):
            raises(None)
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

    def look(apply_model, call):
        worst.append(max(map(faults_at, range(250))))
        return apply_model(call["input"], call["timestep"], **call["c"])

    fast, worst = plain.compiled().but(steps=1), []
    fast.model.set_model_unet_function_wrapper(look)
    assert_matches(fast, plain.but(steps=1))
    assert max(worst) < 1000


def test_a_workflows_own_error_is_the_hosts_and_drops_nothing(plain):
    fast = plain.compiled()
    fast.sample()
    wrong_prompt = Setup.of(fast.model, width=1024)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        wrong_prompt.sample()
    assert_matches(fast, plain)


@pytest.mark.parametrize("when", ["Checking", "Preparing", "step 2"])
def test_cancel_stops_within_a_step_and_the_next_run_is_right(plain, when):
    fast = plain.compiled().but(steps=20)
    model = fast.model.clone()
    status = fast.status

    def cancel_after_two_steps(arguments):
        if when == "step 2" and status.calls.total() == 2:
            management.interrupt_current_processing()
        return arguments["denoised"]

    model.set_model_sampler_post_cfg_function(cancel_after_two_steps)
    status.listener = lambda _: status.activity.startswith(when) and management.interrupt_current_processing()
    with pytest.raises(management.InterruptProcessingException):
        fast.but(model=model).sample()
    assert status.calls.total() <= 2
    status.listener = None
    assert_matches(fast.but(steps=3), plain)


def test_the_model_can_be_saved_afterwards(plain):
    import folder_paths

    def saved(setup, name):
        node_class = sys.modules["nodes"].NODE_CLASS_MAPPINGS["ModelSave"]
        in_prompt(lambda: node_class().save(setup.model, name))
        return load_file(f"{folder_paths.get_output_directory()}/{name}_00001_.safetensors")

    fast = lora(plain.compiled())
    fast.sample()
    ours, theirs = saved(fast, "ours"), saved(lora(plain), "theirs")
    assert ours.keys() == theirs.keys() and all(torch.equal(ours[key], theirs[key]) for key in ours)
    assert_matches(fast, lora(plain))


def test_gradients_take_the_hosts_path(plain):
    model = plain.compiled().model
    model.set_model_unet_function_wrapper(
        lambda apply, call: torch.enable_grad()(apply)(call["input"], call["timestep"], **call["c"])
    )
    assert_matches(plain.but(model=model), plain, ["host"])
    assert "training" in plain.but(model=model).status.line()


@pytest.mark.skipif(torch.__version__ < "2.6", reason="this PyTorch is too old to keep a compiled model eager")
def test_the_built_in_compile_node_on_top(plain):
    from comfy_api.torch_helpers import set_torch_compile_wrapper

    model = plain.compiled().model.clone(disable_dynamic=True)
    set_torch_compile_wrapper(model, backend="eager")
    fast = plain.but(model=model, steps=1)
    with torch.compiler.set_stance("force_eager"):
        assert_matches(fast, plain.but(steps=1), ["host"])
    assert "another compile node" in fast.status.line()


def test_a_class_wide_replacement_is_honoured(plain, monkeypatch):
    from comfy.ldm.modules.attention import GEGLU

    fast = plain.compiled()
    before, stock = fast.sample(), GEGLU.forward
    monkeypatch.setattr(GEGLU, "forward", lambda self, tokens: stock(self, tokens) * 3)
    assert error(assert_matches(fast, plain, ["host"]), before) > 2 * TOLERANCE
    assert "GEGLU.forward is replaced" in fast.status.line()


def test_options_can_be_deep_copied_and_a_loader_needs_no_reload_factory(plain):
    plain.model.cached_patcher_init = None
    fast = plain.compiled()
    fast.model.wrappers = copy.deepcopy(fast.model.wrappers)
    assert_matches(fast, plain)


def test_a_newer_hosts_switch_for_cuda_graphs(plain, monkeypatch, preparations):
    monkeypatch.setattr(comfy.cli_args.args, "disable_cuda_graphs", True, raising=False)
    fast = plain.compiled()
    assert_matches(fast, plain, ["fused"])
    assert "--disable-cuda-graphs" in fast.status.line()


def test_each_running_module_has_its_own_state(plain, preparations):
    """As the host's multi-GPU split does, run one node's wrappers over a second copy of the model."""
    fast, other = plain.compiled(), Setup.of(load_unet("small-sd15@2"))
    twin = other.model.clone()
    twin.wrappers, twin.attachments = fast.model.wrappers, fast.model.attachments
    for _ in range(2):
        assert_matches(fast, plain, [REPLAYED])
        assert_matches(other.but(model=twin), other, [REPLAYED])
    assert (fast.status.checks, fast.status.captures, len(preparations)) == (0, 0, 2)


@pytest.mark.gpu
@pytest.mark.parametrize("fault", ["reads a value", "breaks the capture"])
def test_a_failed_capture_leaves_the_gpu_usable(plain, monkeypatch, fault):
    if fault == "reads a value":
        break_fused(monkeypatch, lambda result: result + 0 * result.sum().item())
    elif torch.cuda.get_allocator_backend() == "native":
        break_fused(monkeypatch, lambda result: torch.cuda.synchronize() or result)
    else:
        pytest.skip("under cudaMallocAsync, torch aborts the process when a capture is broken")
    fast = plain.compiled()
    assert_matches(fast, plain, ["fused"])
    assert "the capture failed" in fast.status.line()
    assert torch.randn(4, device="cuda").isfinite().all()
    monkeypatch.undo()
    fresh = Setup.of(node("UNETLoader", unet_name="small-sd15.safetensors", weight_dtype="default"))
    assert_matches(fresh.compiled(), fresh)
