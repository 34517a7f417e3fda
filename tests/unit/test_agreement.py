"""The comparison behind the self-check, the graph check and the choice of kernels."""

from collections import OrderedDict
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import pytest
import torch
from comfyui_quickstep.compile.utils.comparing import comparable, disagreement
from comfyui_quickstep.compile.utils.nested import map_tensors, tensors_in
from torch.overrides import TorchFunctionMode


@pytest.mark.parametrize("shape", [(), (2, 5), (2, 3, 2**21)], ids=str)
def test_equal_off_and_not_finite(shape):
    wanted = torch.ones(shape, dtype=torch.float16)
    assert disagreement(wanted * 1.005, wanted, torch.float16) is None
    assert disagreement(wanted * 1.5, wanted, torch.float16) == "a result 50.0% off"
    spoiled = wanted.clone()
    spoiled.view(-1)[-1] = float("nan")
    assert disagreement(spoiled, wanted, torch.float16) == "values that are not finite"
    assert (disagreement(wanted, spoiled, torch.float16) is None) == (wanted.numel() > 1)


class Pair(NamedTuple):
    first: torch.Tensor
    second: torch.Tensor


@dataclass(frozen=True)
class Record:
    value: Any


@pytest.mark.parametrize(
    "wrap", [lambda each: Pair(each * 0, each), Record, lambda each: OrderedDict(a=[(Record(each),)])]
)
def test_a_wrong_result_is_found_in_any_container_and_copied_with_it(wrap):
    right = wrap(torch.ones(4))
    assert disagreement(right, right, torch.float32) is None
    assert disagreement(map_tensors(torch.neg, right), right, torch.float32) == "a result 200.0% off"
    assert type(map_tensors(torch.neg, right)) is type(right)


@pytest.mark.parametrize(
    "blind",
    [torch.full((4,), float("nan")), torch.zeros(4), torch.ones(0, 3), (), SimpleNamespace(hidden=torch.ones(4))],
    ids=["NaN", "zero", "empty", "no tensor", "unknown object"],
)
def test_nothing_agrees_with_a_result_that_could_hide_a_fault(blind):
    assert not comparable(blind)
    assert disagreement(blind, blind, torch.float32) == "a result that cannot be checked"


def test_the_exporter_can_trace_a_walk_over_plain_containers():
    def doubled(tensor):
        return tensors_in(map_tensors(lambda each: each * 2, ({"image": tensor, "scale": 1.0}, [tensor])))

    assert [each.item() for each in torch.compile(doubled, backend="eager", fullgraph=True)(torch.ones(()))] == [2, 2]


def test_nine_percent_is_no_rounding_in_bf16():
    wanted = torch.randn(999, generator=torch.Generator().manual_seed(0)).bfloat16()
    assert disagreement(wanted * 1.09, wanted, torch.bfloat16) == "a result 9.0% off"


def test_a_block_is_judged_by_what_it_adds():
    stream, branch = torch.randn(2, 64, 256, generator=torch.Generator().manual_seed(0))
    stream[:, 3] = 3e4  # As in Flux, a few channels dwarf the rest.
    stream, wanted = stream.bfloat16(), (stream + branch).bfloat16()
    rounded_twice, without_the_branch = stream + branch.bfloat16(), stream
    assert disagreement(without_the_branch, wanted, torch.bfloat16) is None
    assert disagreement(without_the_branch, wanted, torch.bfloat16, inputs=[stream * 2, stream])
    assert disagreement(rounded_twice, wanted, torch.bfloat16, inputs=[stream]) is None


def test_rounding_beside_mid_grey_is_no_fault():
    grey = torch.full((3, 8, 8), 0.004)
    assert disagreement(grey + 0.002, grey, torch.bfloat16)
    assert disagreement(grey + 0.002, grey, torch.bfloat16, least_magnitude=0.1) is None
    assert disagreement(grey + 0.02, grey, torch.bfloat16, least_magnitude=0.1)


def test_a_large_result_is_never_copied_whole():
    copies = []

    class Watching(TorchFunctionMode):
        def __torch_function__(self, function, _, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            copies.extend([result.nbytes] if isinstance(result, torch.Tensor) else [])
            return result

    image = torch.ones(1, 64, 512, 1024, dtype=torch.float16).contiguous(memory_format=torch.channels_last)
    with Watching():
        assert disagreement(image, image, torch.float16) is None
    assert 0 < max(copies) <= image.nbytes / 4
