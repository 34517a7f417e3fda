"""Other code sees the real model and all its options, runs once, and is never left out."""

import contextlib
import copy
import dataclasses
import os
import weakref
from unittest import mock

import comfy.controlnet
import comfy.ldm.flux.math
import comfy.ldm.modules.attention
import comfy.ldm.wan.model
import comfy.ops
import pytest
import torch
from changes import apply_control, load_controlnet
from hosting import (
    FASTEST,
    ON_GPU,
    Setup,
    assert_matches,
    compile_part,
    error,
    fail_after_piece,
    fp32_vae,
    in_prompt,
    load_unet,
    loaded,
    noise,
    not_foreign,
)
from hosting import TOLERANCE as UNET_TOLERANCE
from torch import nn
from transformer_setups import COMPILED, TOLERANCE, compiled, plain_setup, prepare


@pytest.fixture(scope="module", autouse=True)
def _files_and_compiler(models):
    prepare(models)


def around_each_call(setup, around):
    """`around(model, step)` gives a context manager, which surrounds that step's call of the model."""

    def wrapper(apply_model, call):
        steps.append(None)
        with around(apply_model.__self__.diffusion_model, len(steps) - 1):
            return apply_model(call["input"], call["timestep"], **call["c"])

    model, steps = setup.model.clone(), []
    model.set_model_unet_function_wrapper(wrapper)
    return setup.but(model=model)


def inside(setup, wrapper):
    model = setup.model.clone()
    model.add_wrapper_with_key("diffusion_model", "test", wrapper)
    return setup.but(model=model)


def assert_follows(change, fast, plain, paths, tolerance=TOLERANCE):
    """After a first job without the change. The change must matter, and must leave no trace."""
    bare = plain.sample_repeatably()
    fast.sample()
    usual = fast.paths
    assert error(assert_matches(change(fast), change(plain), paths, tolerance), bare) > 10 * tolerance
    assert torch.equal(plain.sample(), bare)
    assert_matches(fast, plain, usual, tolerance)
    assert not any("traced whole" in note for note in fast.status.notes)


@pytest.mark.parametrize(("name", "home"), [("wan", comfy.ldm.wan.model), ("flux", comfy.ldm.flux.math)])
def test_a_global_that_is_rebound_for_the_middle_steps_and_acts_from_the_second_block(name, home):
    def change(setup):
        def sparse(*args, **kwargs):
            assert not torch.compiler.is_compiling()
            calls.append((kwargs["transformer_options"]["block_index"], sorted(kwargs["transformer_options"])))
            return usual(*args, **kwargs) * (-6 if calls[-1][0] else 1)

        def around(_, step):
            return mock.patch.object(home, "optimized_attention", sparse if step in (1, 2) else usual)

        seen.append(calls := [])
        return around_each_call(setup, around)

    plain, usual, seen = plain_setup(name).but(steps=4), home.optimized_attention, []
    assert_follows(change, compiled(plain), plain, [COMPILED])
    ours, theirs = ([(index, set(names) - {"wrappers"}) for index, names in calls] for calls in seen)
    assert ours == theirs and len(ours) == 8


def test_a_block_is_one_graph_again_once_a_rebound_global_is_gone(monkeypatch):
    plain, usual = plain_setup("wan").but(steps=3), comfy.ldm.wan.model.optimized_attention
    fast = compiled(plain, dynamic="on")  # No other test has built for this.
    with monkeypatch.context() as patch:
        patch.setattr(comfy.ldm.wan.model, "optimized_attention", lambda *args, **kwargs: -usual(*args, **kwargs))
        assert_matches(fast, plain, [COMPILED], TOLERANCE)
    assert_matches(fast, plain, [COMPILED], TOLERANCE)
    monkeypatch.setattr(loaded("compile.runtime.attempt").Attempt, "before_foreign_code", None)
    assert_matches(fast, plain, [COMPILED], TOLERANCE)


@pytest.mark.parametrize("gains", [[-6.0], {0: -6.0}], ids=["list", "dict"])
def test_a_blocks_container_is_replaced_between_two_runs(gains, monkeypatch):
    plain = plain_setup("wan")
    blocks = plain.model.model.diffusion_model.blocks
    kind = type(blocks[0].self_attn)
    usual = kind.forward
    forward = not_foreign(lambda self, *args, **kwargs: usual(self, *args, **kwargs) * self.gains[0])
    gained = type("Gained", (kind,), {"forward": forward, "__module__": kind.__module__})
    for block in blocks:
        block.self_attn.__class__, block.self_attn.gains = gained, [1.0]
    fast = compiled(plain)
    before = assert_matches(fast, plain, [COMPILED], TOLERANCE)
    blocks[1].self_attn.gains = gains
    assert error(assert_matches(fast, plain, [COMPILED], TOLERANCE), before) > 10 * TOLERANCE


def test_state_that_a_pack_keeps_on_a_block_rebuilds_nothing():
    @contextlib.contextmanager
    def around(model, step):
        if step:
            model.blocks[0].latest, model.blocks[0].ffn.step = torch.ones(step), step
        yield

    plain = plain_setup("wan").but(steps=6)
    fast = around_each_call(compiled(plain), around)
    assert_matches(fast, plain, [COMPILED], TOLERANCE)
    assert fast.status.checks == 1 and not fast.status.notes


@pytest.mark.parametrize("name", ["unet", "wan"])
def test_the_hosts_cast_is_replaced_after_the_first_job(name):
    def halved(*args, **kwargs):
        weight, *rest = usual(*args, **kwargs)
        return weight if weight is None else weight * -0.5, *rest

    @contextlib.contextmanager
    def around(model, _):
        layers = [each for each in model.modules() if hasattr(each, "comfy_cast_weights")]
        with mock.patch.object(comfy.ops, "cast_bias_weight", halved), contextlib.ExitStack() as undo:
            for layer in layers:
                undo.enter_context(mock.patch.dict(vars(layer), comfy_cast_weights=True)) if not ON_GPU else None
            yield

    usual, plain = comfy.ops.cast_bias_weight, Setup.of(load_unet()) if name == "unet" else plain_setup(name)
    fast, tolerance = (plain.compiled(), UNET_TOLERANCE) if name == "unet" else (compiled(plain), TOLERANCE)
    assert_follows(lambda setup: around_each_call(setup, around), fast, plain, ["host"], tolerance)


@pytest.mark.parametrize("loader", ["static", "dynamic"])
@pytest.mark.parametrize("name", ["unet", "wan"])
def test_weights_are_doubled_in_place_in_the_middle_of_a_run(name, loader, request, monkeypatch):
    """Under Dynamic VRAM only the small layers have their weights on the card, and we keep copies of those."""

    @contextlib.contextmanager
    def around(model, step):
        weights = [each for each in model.parameters() if not each.is_meta and each.is_cuda == ON_GPU]
        chosen = [each for each in weights if each.ndim == 1 or each.ndim == 4 or name == "wan"][:: 1 if ON_GPU else 3]
        for weight in chosen if step == 1 else ():
            weight.data.mul_(2)
        yield
        for weight in chosen if step == 2 else ():
            weight.data.div_(2)

    if loader == "dynamic":
        request.getfixturevalue("dynamic_vram")
    else:
        monkeypatch.setattr(comfy.model_patcher, "CoreModelPatcher", comfy.model_patcher.ModelPatcher)
        monkeypatch.setattr(comfy.memory_management, "aimdo_enabled", False)
    request.getfixturevalue("graphs_on_any_device")
    plain = Setup.of(load_unet()) if name == "unet" else plain_setup(name).but(steps=3)
    fast, paths = (plain.compiled(), ["fused+graph"]) if name == "unet" else (compiled(plain), [COMPILED])
    tolerance = UNET_TOLERANCE * (1 if ON_GPU else 2) if name == "unet" else TOLERANCE
    assert_follows(lambda setup: around_each_call(setup, around), fast, plain, paths, tolerance)


@pytest.mark.parametrize("name", ["unet", "wan"])
def test_a_wrapper_is_given_the_model_itself(name):
    def change(setup):
        def wrapper(executor, *args, **kwargs):
            assert executor.class_obj is model and type(executor.class_obj) is kind
            state[executor.class_obj] = state.get(executor.class_obj, 0) + 1
            return executor(*args, **kwargs) * -state[executor.class_obj]

        state = weakref.WeakKeyDictionary()
        return inside(setup, wrapper)

    plain = Setup.of(load_unet()) if name == "unet" else plain_setup(name)
    model = plain.model.model.diffusion_model
    kind, fast = type(model), plain.compiled() if name == "unet" else compiled(plain)
    assert_follows(change, fast, plain, [FASTEST if name == "unet" else COMPILED])


class CallsTheBlocks(nn.Module):
    """As a first-block cache does."""

    def __init__(self, blocks):
        super().__init__()
        self.blocks = blocks

    def forward(self, tokens, **inputs):
        for block in self.blocks:
            tokens = block(tokens, **inputs)
        return -tokens


@pytest.mark.parametrize("where", ["around the call", "inside our wrapper"])
@pytest.mark.parametrize(
    "rearranged",
    [
        lambda blocks: [*blocks, blocks[0], blocks[1]],
        lambda blocks: blocks[1:],
        lambda blocks: [CallsTheBlocks(blocks)],
    ],
    ids=["longer", "shorter", "one module that calls them"],
)
def test_another_list_of_blocks_for_one_call(rearranged, where):
    def around(model, _):
        return mock.patch.object(model, "blocks", nn.ModuleList(rearranged(model.blocks)))

    def wrapper(executor, *args, **kwargs):
        with around(executor.class_obj, None):
            return executor(*args, **kwargs)

    def change(setup):
        return around_each_call(setup, around) if where == "around the call" else inside(setup, wrapper)

    plain = plain_setup("wan")
    model = plain.model.model.diffusion_model
    blocks = model.blocks
    assert_follows(change, compiled(plain), plain, [COMPILED], TOLERANCE / (4 if ON_GPU else 1))
    assert model.blocks is blocks


@pytest.mark.parametrize("name", ["unet", "flux"])
def test_nothing_of_ours_stays_on_the_model_or_is_seen_by_a_patch(name):
    def attributes():
        return [[each for each in vars(module) if callable(vars(module)[each])] for module in model.modules()]

    def settings():
        config = torch._dynamo.config
        return dict(os.environ), config.recompile_limit, config.accumulated_recompile_limit, config.specialize_int

    def patch(output, options):
        seen.append((settings(), type(options["sigmas"]), "optimized_attention_override" in options))
        return output

    plain, seen = Setup.of(load_unet()) if name == "unet" else plain_setup(name), []
    model = plain.model.model.diffusion_model
    plain.model.set_model_attn1_output_patch(patch)
    fast = compiled(plain, dynamic="on")
    plain.sample()
    before, theirs = attributes(), copy.copy(seen)
    seen.clear()
    fast.sample()
    assert "host" not in fast.paths and seen == theirs and attributes() == before


@pytest.mark.parametrize(
    "failure", [torch.OutOfMemoryError("out of memory"), RuntimeError("no kernel image")], ids=repr
)
@pytest.mark.parametrize("piece", [1, 4, 9, 14, 23, 40])
def test_a_unet_fails_half_way_through_a_call_and_a_patch_counts_its_calls(piece, failure, monkeypatch):
    def counting(setup):
        def patch(image, *_):
            calls.append(None)
            return image * (1 + len(calls) % 3)

        model, calls = setup.model.clone(), []
        model.set_model_input_block_patch(patch)
        model.set_model_attn1_output_patch(patch)
        return setup.but(model=model)

    plain = Setup.of(load_unet(), steps=2)
    fail_after_piece(monkeypatch, piece, copy.copy(failure))
    fast = counting(plain.compiled())
    assert error(fast.sample(), counting(plain).sample()) < 2 * UNET_TOLERANCE
    assert "torch" in fast.paths and ("memory ran out" in fast.status.line() or "no kernel image" in fast.status.line())


def test_a_patched_unet_is_checked_against_the_host(monkeypatch):
    patched = loaded("compile.comfyui.models.unet.patches").PatchedBlock
    monkeypatch.setattr(patched, "_replacement", lambda *_: None)
    plain = Setup.of(load_unet())
    plain.model.set_model_attn1_replace(lambda query, key, value, _: -value, "input", 1)
    plain.model.set_model_attn2_replace(lambda query, key, value, _: -query, "input", 1)
    fast = plain.compiled()
    assert_matches(fast, plain, ["host"])
    assert "in its self-check" in fast.status.line()


@pytest.mark.parametrize(
    ("module", "owner", "method", "paths"),
    [
        ("runtime.runner", "Runner", "end_run", [COMPILED]),
        ("runtime.step", "Step", "finish", ["host"]),
        ("runtime.fast_path", "FastPath", "_plan", ["host"]),
        ("runtime.guards", "ModuleGuards", "_look", ["host"]),
        ("comfyui.models.transformer.block_call", "BlockCall", "__init__", ["host"]),
        ("comfyui.weights.block", "BlockBinder", "unbind", ["host"]),
        ("comfyui.host", "_ComfyUI", "__init__", ["host"]),
        ("comfyui.host", "_ComfyUI", "report_held", [COMPILED]),
    ],
)
def test_an_error_anywhere_in_our_work_costs_no_job(module, owner, method, paths, monkeypatch):
    def fail(*_, **__):
        failures.append(None)
        raise RuntimeError("a bug of ours")

    plain, failures = plain_setup("flux"), []
    monkeypatch.setattr(getattr(loaded(f"compile.{module}"), owner), method, fail)
    assert_matches(compiled(plain), plain, paths, TOLERANCE)
    assert failures


def test_an_error_of_ours_after_a_patch_has_run_costs_no_job(monkeypatch):
    def unbind(binder):
        usual(binder)
        if calls == [None]:
            calls.append("failed")
            raise RuntimeError("a bug of ours")

    plain, calls, kind = plain_setup("wan"), [], loaded("compile.comfyui.weights.block").BlockBinder
    usual = kind.unbind
    plain.model.set_model_attn2_patch(lambda given: calls.append(None) or given["x"])
    monkeypatch.setattr(kind, "unbind", unbind)
    assert_matches(compiled(plain), plain, [COMPILED], TOLERANCE)
    assert "failed" in calls


def test_a_hook_that_a_patch_registers_at_its_first_call():
    def patched():
        def patch(given):
            if not hooks:
                hooks.append(blocks[0].self_attn.register_forward_hook(lambda _, __, result: result * -6))
            return given["x"]

        setup, hooks = plain_setup("wan").but(steps=4), []
        blocks = setup.model.model.diffusion_model.blocks
        setup.model.set_model_attn2_patch(patch)
        return setup

    fast, plain = compiled(patched()), patched()
    assert error(fast.sample(), plain.sample()) < TOLERANCE and COMPILED in fast.paths
    assert error(assert_matches(fast, plain, [COMPILED], TOLERANCE), plain_setup("wan").but(steps=4).sample()) > 0.2


@pytest.mark.parametrize("how", ["a hook", "another weight"])
@pytest.mark.parametrize("caller", ["a patch", "an override"])
def test_foreign_code_changes_a_later_layer_of_its_own_block(how, caller):
    def change_the_block(options):
        norm = blocks[options["block_index"]].norm3 if caller == "an override" else None
        layer = blocks[options["block_index"]].ffn[2]
        if how == "a hook":
            undo.enter_context(layer.register_forward_hook(lambda _, __, result: result * -6))
        else:
            layer = norm or layer
            undo.callback(setattr, layer.weight, "data", layer.weight.data)
            layer.weight.data = layer.weight.data * -6

    def override(usual, *args, **kwargs):
        if args[0].shape == args[1].shape:
            change_the_block(kwargs["transformer_options"])
        return usual(*args, **kwargs)

    plain, undo = plain_setup("wan"), contextlib.ExitStack()
    blocks, bare = plain.model.model.diffusion_model.blocks, plain.sample()
    if caller == "a patch":
        plain.model.set_model_attn2_patch(lambda given: change_the_block(given["transformer_options"]) or given["x"])
    else:
        plain.model.model_options["transformer_options"]["optimized_attention_override"] = override
    fast, plain = (around_each_call(each, lambda *_: undo) for each in (compiled(plain), plain))
    expected = plain.sample()
    is_ignored = plain.model.is_dynamic() and (how, caller) == ("another weight", "a patch")  # That weight is paged.
    assert error(fast.sample(), expected) < TOLERANCE, fast.status.line()
    assert fast.paths == {COMPILED if is_ignored else "torch"}, fast.status.line()
    assert error(expected, bare) > 10 * TOLERANCE or plain.model.is_dynamic()


def test_a_unets_global_is_rebound_to_a_packs_bound_method():
    class Pack:
        step = 0

        def attend(self, *args, **kwargs):
            return usual(*args, **kwargs) * (-6 if self.step else 1)

        def around(self, _, step):
            self.step = step
            return mock.patch.object(comfy.ldm.modules.attention, "optimized_attention", self.attend)

    plain, usual = Setup.of(load_unet()), comfy.ldm.modules.attention.optimized_attention
    change = lambda setup: around_each_call(setup, Pack().around)  # noqa: E731
    assert_follows(change, plain.compiled(), plain, ["host"], UNET_TOLERANCE / (2 if ON_GPU else 1))


def test_another_packs_compiled_function_is_no_replacement():
    """Dynamo stores the result of that pack's back end in the module of the function that was compiled."""
    host = comfy.ldm.modules.attention
    torch.compile(host.GEGLU(4, 4, operations=torch.nn), backend=lambda graph, _: lambda *inputs: graph(*inputs))(
        noise(4)
    )
    assert any(name.startswith("__compiled_fn") for name in vars(host))
    plain = Setup.of(load_unet())
    assert_matches(plain.compiled(), plain)


def test_a_function_mode_sees_a_unets_operations(graphs_on_any_device):
    class Louder(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            return result * -6 if function is nn.functional.gelu else result

    def change(setup):
        return around_each_call(setup, lambda _, step: Louder() if step else contextlib.nullcontext())

    plain = Setup.of(load_unet())
    assert_follows(change, plain.compiled(), plain, ["fused+graph", "host"], UNET_TOLERANCE / (2 if ON_GPU else 1))


@pytest.mark.parametrize("name", ["unet", "wan"])
def test_a_pack_keeps_state_on_the_model_that_refers_to_itself(name):
    @dataclasses.dataclass(eq=False)
    class State:
        owner: object = None

    plain = Setup.of(load_unet()) if name == "unet" else plain_setup(name)
    model = plain.model.model.diffusion_model
    state = (model if name == "unet" else model.blocks[0]).pack = State()
    state.owner = State(state)
    fast, paths = (plain.compiled(), [FASTEST]) if name == "unet" else (compiled(plain), [COMPILED])
    assert_matches(fast, plain, paths, TOLERANCE)


def test_a_wrapper_hands_one_controlnets_residuals_to_two_calls():
    def twice(apply_model, call):
        residuals = {"middle": [15 * noise(1, width, 1, 1).to(call["input"].device, dtype)]}
        apply_model(call["input"], call["timestep"], **{**call["c"], "control": residuals})
        assert residuals == {"middle": []}
        return apply_model(call["input"], call["timestep"], **{**call["c"], "control": residuals})

    plain = Setup.of(load_unet())
    width, dtype = plain.model.model.diffusion_model.middle_block[0].channels, plain.model.model.get_dtype()
    plain.model.set_model_unet_function_wrapper(twice)
    assert_matches(plain.compiled(), plain)


def test_a_wrapper_runs_a_changed_copy_of_the_unet():
    def wrapper(executor, *args, **kwargs):
        assert executor.original.__self__ is executor.class_obj
        other = copy.copy(executor.class_obj)
        other._modules = {**other._modules, "out": nn.Sequential(*other.out, nn.ReLU())}
        return other._forward(*args, **kwargs)

    plain = Setup.of(load_unet())
    assert_follows(lambda setup: inside(setup, wrapper), plain.compiled(), plain, ["host"], UNET_TOLERANCE)


def test_a_repeated_step_leaves_out_the_patches_around_the_model(monkeypatch):
    def counting(setup):
        def timestep(timestep, **_):
            calls.append(None)
            return timestep * (1 if len(calls) % 2 else 0.2)

        model, calls = setup.model.clone(), []
        model.add_object_patch("process_timestep", timestep)
        return setup.but(model=model)

    plain = plain_setup("flux")
    fail_after_piece(monkeypatch, 3)
    assert_matches(counting(compiled(plain)), counting(plain), ["host"], TOLERANCE)


def test_a_hook_on_a_controlnets_hint_encoder_runs_once_in_each_call():
    def hook(_, __, result):
        calls.append(None)
        return result * (20 if len(calls) % 2 else -20)

    plain, control, calls = Setup.of(load_unet(), steps=2), load_controlnet(), []
    control.control_model.input_hint_block.register_forward_hook(hook)
    fast = compile_part("ControlNet", control_net=control)
    assert error(apply_control(plain, fast).sample(), apply_control(plain, control).sample()) < UNET_TOLERANCE
    assert len(calls) == 4 and fast.quickstep.node.status.calls == {"host": 2}


def test_a_pack_makes_a_new_vae_of_a_compiled_ones_class(models):
    def decode(vae):
        return in_prompt(lambda: type(vae)(sd=vae.get_sd(), dtype=torch.float32).decode(noise(1, 4, 4, 4)))

    vae = fp32_vae(models)
    assert torch.equal(decode(compile_part("VAE", vae=vae)), decode(vae))


@pytest.mark.parametrize("converted", ["before our node", "after our node"])
def test_a_pack_converts_a_controlnet_to_its_own_class_with_a_method_on_the_instance(converted):
    class Advanced(comfy.controlnet.ControlNet):
        def __init__(self, source):
            super().__init__(
                source.control_model, load_device=source.load_device, manual_cast_dtype=source.manual_cast_dtype
            )
            self.get_control = self.louder
            source.copy_to(self)

        def louder(self, *args):
            found = super().get_control(*args)
            return {name: [None if each is None else each * -20 for each in listed] for name, listed in found.items()}

        def copy(self):
            return Advanced(self)

    plain, control = Setup.of(load_unet(), steps=2), load_controlnet()
    is_first = converted == "before our node"
    ours = compile_part("ControlNet", control_net=in_prompt(lambda: Advanced(control)) if is_first else control)
    actual = apply_control(plain, ours if is_first else in_prompt(lambda: Advanced(ours))).sample()
    assert error(actual, apply_control(plain, in_prompt(lambda: Advanced(control))).sample()) < 2 * UNET_TOLERANCE
    assert error(actual, apply_control(plain, control).sample()) > 20 * UNET_TOLERANCE
    assert ours.quickstep.node.status.calls == {FASTEST: 2}
