"""Each kernel against its reference in float64: interpreted on the CPU, real on a GPU."""

import functools

import pytest
import torch

pytest.importorskip("triton")

from comfyui_quickstep.compile.kernels import reference
from comfyui_quickstep.compile.kernels.attention import attention
from comfyui_quickstep.compile.kernels.bias_residual import bias_residual
from comfyui_quickstep.compile.kernels.geglu import geglu
from comfyui_quickstep.compile.kernels.group_norm import group_norm
from comfyui_quickstep.compile.kernels.layer_norm import layer_norm
from comfyui_quickstep.compile.kernels.linear_geglu import TILES, linear_geglu
from comfyui_quickstep.compile.nested import map_tensors, tensors_in

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
pytestmark = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)


@pytest.fixture
def random(dtype):
    generator = torch.Generator().manual_seed(0)
    return lambda *shape, mean=0.0: (torch.randn(*shape, generator=generator) + mean).to(DEVICE, dtype)


def assert_equals_reference(kernel, *args, slack=1.0, **kwargs):
    """Within rounding of the exact result: a fused kernel rounds once."""
    exact_args, exact_kwargs = map_tensors(torch.Tensor.double, (args, kwargs))
    expected = getattr(reference, kernel.__name__)(*exact_args, **exact_kwargs)
    tolerance = max(2 * torch.finfo(args[0].dtype).eps, 4e-6) * slack
    for got, wanted in zip(tensors_in(kernel(*args, **kwargs)), tensors_in(expected), strict=True):
        assert got.dtype == args[0].dtype
        torch.testing.assert_close(got.double(), wanted, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    ("shape", "groups"),
    [((2, 320, 5, 7), 32), ((1, 960, 3, 3), 32), ((3, 21, 1, 13), 7), ((1, 128, 23, 17), 32), ((1, 600, 2, 1), 2)],
)
@pytest.mark.parametrize("folded", [False, True])
def test_group_norm(random, shape, groups, folded):
    pictures, channels = shape[:2]
    extras = {"silu": True, "conv_bias": random(channels), "shift": random(pictures, channels * 2)[:, channels:]}
    image = random(*shape).contiguous(memory_format=torch.channels_last if folded else torch.contiguous_format)
    assert_equals_reference(
        group_norm, image, groups, random(channels), random(channels), 1e-5, **extras if folded else {}
    )


def test_group_norm_when_the_mean_dwarfs_the_spread(random, dtype):
    mean = {torch.float16: 500.0, torch.bfloat16: 100.0, torch.float32: 10_000.0}[dtype]
    # In fp32 the mean itself can only be stored to 1e-3 of the spread.
    slack = 1000 if dtype == torch.float32 else 1
    assert_equals_reference(group_norm, random(1, 64, 19, 21, mean=mean), 32, random(64), random(64), 1e-6, slack=slack)


def test_group_norm_with_an_outlier_where_it_starts_summing(random):
    image = random(1, 64, 24, 24)
    image[:, :, 0, 0] = 3000
    assert_equals_reference(group_norm, image, 32, random(64), random(64), 1e-6, slack=4)


def test_group_norm_of_a_flat_image(random):
    assert_equals_reference(group_norm, random(1, 32, 3, 3) * 0 + 7, 32, random(32), random(32), 1e-5)


@pytest.mark.parametrize("shape", [(2, 35, 320), (1, 3, 1280), (1, 1, 77), (3, 5, 2056)])
@pytest.mark.parametrize("with_update", [False, True])
def test_layer_norm(random, shape, with_update):
    width, update = shape[-1], random(*shape) if with_update else None
    assert_equals_reference(layer_norm, random(*shape, mean=3), random(width), random(width), 1e-5, update=update)


@pytest.mark.parametrize("shape", [(2, 9, 2560), (1, 1, 6), (3, 17, 530)])
def test_geglu(random, shape):
    assert_equals_reference(geglu, random(*shape), random(shape[-1]))
    assert_equals_reference(geglu, random(*shape))


@pytest.mark.parametrize("shape", [(2, 5, 7, 320), (1, 1, 1, 3), (33, 67)])
def test_bias_residual(random, shape):
    assert_equals_reference(bias_residual, random(*shape), random(shape[-1]), random(*shape))
    assert_equals_reference(bias_residual, random(*shape), random(shape[-1]))
    assert_equals_reference(bias_residual, random(*shape), None, random(*shape))


def skip_without_16_bit_matmuls(dtype):
    if dtype == torch.float32 or (dtype == torch.bfloat16 and DEVICE == "cpu"):
        pytest.skip("a kernel for 16-bit numbers, and the interpreter multiplies only fp16")


@pytest.mark.parametrize("tile", TILES, ids=str)
@pytest.mark.parametrize(("rows", "depth", "columns"), [(1, 64, 256), (131, 320, 512), (1157, 128, 256)])
def test_linear_geglu(random, dtype, tile, rows, depth, columns):
    skip_without_16_bit_matmuls(dtype)
    tiled = functools.wraps(linear_geglu)(functools.partial(linear_geglu, tile=tile))
    tokens, weight = random(1, rows, depth), random(columns, depth) / depth**0.5
    assert_equals_reference(tiled, tokens, weight, random(columns))
    assert_equals_reference(tiled, tokens, weight)


@pytest.mark.parametrize(("queries", "keys", "heads", "width"), [(70, 77, 3, 40), (1, 1, 1, 64), (9, 231, 2, 160)])
def test_attention_over_packed_keys_and_values(random, dtype, queries, keys, heads, width):
    skip_without_16_bit_matmuls(dtype)
    _, key, value = random(2, keys, 3 * heads * width).chunk(3, dim=-1)
    assert_equals_reference(attention, random(2, queries, heads * width) * 4, key, value, heads, slack=2)


def test_tensors_that_start_at_an_odd_address(random):
    assert_equals_reference(bias_residual, random(4 * 64 + 1)[1:].view(4, 64), random(65)[1:])


@pytest.mark.gpu
def test_past_two_billion_elements(random, dtype):
    if dtype != torch.float16 or torch.cuda.mem_get_info()[0] < 24 * 1024**3:
        pytest.skip("run once, where 24 GiB are free")
    tile, weight, bias = random(1, 64, 64, 128), random(128), random(128)
    pixels = tile.repeat(1, 65, 64, 1)
    assert pixels.numel() > 2**31
    for kernel in (
        lambda pixels: group_norm(pixels.permute(0, 3, 1, 2), 32, weight, bias, 1e-6, silu=True).permute(0, 2, 3, 1),
        lambda pixels: layer_norm(pixels, weight, bias, 1e-5)[1],
        lambda pixels: geglu(pixels, bias),
        lambda pixels: bias_residual(pixels, bias, pixels),
    ):
        torch.testing.assert_close(kernel(pixels)[:, -64:, -64:], kernel(tile), rtol=2e-3, atol=2e-3)
