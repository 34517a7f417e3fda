"""The comparison behind the self-check, the graph check and the choice of kernels."""

import pytest
import torch
from comfyui_quickstep.compile.core.agreement import disagreement
from torch.overrides import TorchFunctionMode


@pytest.mark.parametrize("shape", [(), (0, 3), (2, 5), (2, 3, 2**21)], ids=str)
def test_equal_off_and_not_finite(shape):
    wanted = torch.ones(shape, dtype=torch.float16)
    assert disagreement(wanted * 1.005, wanted, torch.float16) is None
    if wanted.numel():
        assert disagreement(wanted * 1.5, wanted, torch.float16) == "a result 50.0% off"
        spoiled = wanted.clone()
        spoiled.view(-1)[-1] = float("nan")
        assert disagreement(spoiled, wanted, torch.float16) == "values that are not finite"
        assert disagreement(wanted, spoiled, torch.float16) is None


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
