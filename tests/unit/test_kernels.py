"""Each kernel against its reference in float64: interpreted on the CPU, real on a GPU."""

import pytest
import torch

pytest.importorskip("triton")

from comfyui_quickstep.compile.ops.kernels import (
    int8_matmul,
    linear_geglu,
    linear_geglu_tma,
    reference,
    small_group_norm,
    unfolded_conv,
)
from comfyui_quickstep.compile.ops.kernels.attention import attention
from comfyui_quickstep.compile.ops.kernels.bias_residual import bias_residual
from comfyui_quickstep.compile.ops.kernels.geglu import geglu
from comfyui_quickstep.compile.ops.kernels.group_norm import group_norm
from comfyui_quickstep.compile.ops.kernels.interleave_upsample import interleave_upsample
from comfyui_quickstep.compile.ops.kernels.layer_norm import layer_norm
from comfyui_quickstep.compile.ops.kernels.rms_norm import rms_norm
from comfyui_quickstep.compile.utils.nested import map_tensors, tensors_in

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
pytestmark = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)


@pytest.fixture
def random(dtype):
    generator = torch.Generator().manual_seed(0)
    return lambda *shape, mean=0.0: (torch.randn(*shape, generator=generator) + mean).to(DEVICE, dtype)


@pytest.fixture(params=[group_norm, small_group_norm.group_norm], ids=["two launches", "one launch"])
def either_group_norm(request):
    return request.param


def nhwc(image):
    return image.contiguous(memory_format=torch.channels_last)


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


@pytest.mark.parametrize(("shape", "groups"), [((2, 40, 5, 7), 4), ((3, 21, 1, 13), 7), ((1, 160, 23, 17), 2)])
def test_group_norm_in_one_launch(random, shape, groups):
    pictures, channels = shape[:2]
    inputs = nhwc(random(*shape)), groups, random(channels), random(channels), 1e-5
    shift = random(pictures, channels + 16)[:, 16:]
    for folded in ({}, {"silu": True, "conv_bias": random(channels, mean=30), "shift": shift}):
        assert small_group_norm.variant(*inputs, **folded) is not None
        assert_equals_reference(small_group_norm.group_norm, *inputs, slack=2, **folded)
    assert small_group_norm.variant(random(*shape), *inputs[1:]) is None
    assert small_group_norm.variant(*inputs, shift=random(1, 1)) is None


def test_group_norm_when_the_mean_dwarfs_the_spread(either_group_norm, random, dtype):
    mean = {torch.float16: 500.0, torch.bfloat16: 100.0, torch.float32: 10_000.0}[dtype]
    # In fp32 the mean itself can only be stored to 1e-3 of the spread.
    slack = 1000 if dtype == torch.float32 else 1
    image = nhwc(random(1, 64, 19, 21, mean=mean))
    assert_equals_reference(either_group_norm, image, 32, random(64), random(64), 1e-6, slack=slack)


@pytest.mark.parametrize("row", [0, 12])
def test_group_norm_with_an_outlier_where_it_starts_summing(either_group_norm, random, row):
    image = nhwc(random(1, 64, 24, 24))
    image[:, :, row, 0] = 3000
    assert_equals_reference(either_group_norm, image, 32, random(64), random(64), 1e-6, slack=4)


def test_group_norm_of_a_flat_image(either_group_norm, random):
    assert_equals_reference(either_group_norm, nhwc(random(1, 32, 3, 3) * 0 + 7), 32, random(32), random(32), 1e-5)


@pytest.mark.parametrize("shape", [(2, 35, 320), (1, 3, 1280), (1, 1, 77), (1, 7, 256), (3, 5, 2056)])
def test_layer_norm(random, shape):
    width = shape[-1]
    assert_equals_reference(layer_norm, random(*shape, mean=3), random(width), random(width), 1e-5, random(width))


@pytest.mark.parametrize("shape", [(2, 3, 5, 7, 96), (9, 640), (3, 13)])
def test_rms_norm(random, shape):
    pixels = random(*shape, mean=1) * 300
    pixels[0] = 0
    assert_equals_reference(rms_norm, pixels, random(shape[-1]), shape[-1] ** 0.5, 1e-6, True)
    assert_equals_reference(rms_norm, pixels / 3000, None, shape[-1] ** 0.5, 1.0, False)


def test_a_bias_is_added_in_place_only_if_asked(random):
    values, bias = random(70, 72), random(72)
    expected = bias_residual(values, bias)
    assert not expected.equal(values)
    assert bias_residual(values, bias, in_place=True).equal(expected) and values.equal(expected)


@pytest.mark.parametrize(("size", "stride", "padding"), [(3, 1, 1), (3, 2, 1), (3, 2, 0), (2, 1, 1)])
def test_unfolded_convolution(random, size, stride, padding):
    weight, geometry = nhwc(random(64, 264, size, size) / 48), ((stride, stride), (padding, padding), (1, 1), 1)
    image = nhwc(random(2, 264, 3, 5))
    assert unfolded_conv.variant(image, weight, *geometry)
    assert_equals_reference(unfolded_conv.convolve, image, weight, *geometry, slack=3)
    assert unfolded_conv.variant(nhwc(random(2, 264, 16, 16)), weight, *geometry) is None
    assert bool(unfolded_conv.variant(image, weight.contiguous(), *geometry)) == ((size, padding) == (3, 1))
    if (size, padding) == (3, 1):
        assert_equals_reference(unfolded_conv.convolve, image, weight.contiguous(), *geometry, slack=3)


def test_no_convolution_is_summed_in_fp16_under_the_fast_flag(random, dtype):
    inputs, matmul = (random(1, 8, 1, 1), random(8, 8, 1, 1), (1, 1), (0, 0), (1, 1), 1), torch.backends.cuda.matmul
    before, matmul.allow_fp16_accumulation = matmul.allow_fp16_accumulation, True
    try:
        assert (unfolded_conv.variant(*inputs) is None) == (dtype == torch.float16)
    finally:
        matmul.allow_fp16_accumulation = before


@pytest.mark.parametrize(("shape", "channels"), [((2, 4, 6), 136), ((1, 2, 2), 3)])
def test_interleave_upsample(random, shape, channels):
    assert_equals_reference(interleave_upsample, random(*shape, 4 * channels), random(channels))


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


@pytest.fixture(params=[linear_geglu, linear_geglu_tma], ids=["portable", "tma"])
def either_linear_geglu(request, dtype):
    skip_without_16_bit_matmuls(dtype)
    if request.param is linear_geglu_tma and DEVICE == "cuda" and torch.cuda.get_device_capability()[0] not in (9, 10):
        pytest.skip("needs TMA and 180 kB of shared memory")
    return request.param.linear_geglu


@pytest.mark.parametrize(("rows", "depth", "columns"), [(1, 64, 256), (131, 320, 512), (1157, 128, 256)])
def test_linear_geglu(either_linear_geglu, random, rows, depth, columns):
    tokens, weight = random(1, rows, depth), random(columns, depth) / depth**0.5
    assert_equals_reference(either_linear_geglu, tokens, weight, random(columns))


def test_linear_geglu_at_every_size_of_gate(either_linear_geglu, random):
    """Each gate is one token's first value, times a value of 1."""
    tokens, weight, bias = random(512, 64) * 0, random(256, 64) * 0, random(256) * 0
    tokens[:, 0] = torch.cat((torch.linspace(-9, 9, 506), torch.tensor([-6e4, -300, -20, 20, 300, 6e4])))
    weight[128:, 0] = bias[:128] = 1
    exact = reference.linear_geglu(tokens.double(), weight.double(), bias.double())
    rounding = torch.finfo(tokens.dtype).eps * 0.51
    torch.testing.assert_close(either_linear_geglu(tokens, weight, bias).double(), exact, rtol=rounding, atol=5e-7)


@pytest.mark.parametrize(
    ("queries", "keys", "heads", "width"),
    [(70, 77, 3, 40), (1, 1, 1, 64), (5, 64, 1, 80), (5, 81, 2, 8), (9, 231, 2, 160)],
)
def test_attention_over_packed_keys_and_values(random, dtype, queries, keys, heads, width):
    skip_without_16_bit_matmuls(dtype)
    _, key, value = random(2, keys, 3 * heads * width).chunk(3, dim=-1)
    assert_equals_reference(attention, random(2, queries, heads * width) * 4, key, value, heads, slack=2)


def test_tensors_that_start_at_an_odd_address(random):
    assert_equals_reference(bias_residual, random(4 * 64 + 1)[1:].view(4, 64), random(65)[1:])


@pytest.mark.gpu
@pytest.mark.fills_the_gpu
def test_past_two_billion_elements(random, dtype):
    if dtype != torch.float16 or torch.cuda.mem_get_info()[0] < 24 * 1024**3:
        pytest.skip("run once, where 24 GiB are free")
    tile, weight, bias = random(1, 64, 64, 128), random(128), random(128)
    pixels = tile.repeat(1, 65, 64, 1)
    assert pixels.numel() > 2**31
    for kernel in (
        lambda pixels: group_norm(pixels.permute(0, 3, 1, 2), 32, weight, bias, 1e-6, silu=True).permute(0, 2, 3, 1),
        lambda pixels: layer_norm(pixels, weight, bias, 1e-5, bias)[0],
        lambda pixels: geglu(pixels, bias),
        lambda pixels: bias_residual(pixels, bias, pixels),
    ):
        torch.testing.assert_close(kernel(pixels)[:, -64:, -64:], kernel(tile), rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("tile", int8_matmul.TILES, ids=str)
@pytest.mark.parametrize(("rows", "has_bias"), [(1, True), (131, False)])
def test_int8_matmul(random, dtype, tile, rows, has_bias):
    left, right = ((random(count, 256) * 40).clamp(-127, 127).char() for count in (rows, 512))
    inputs = left, random(rows).float() / 99, right, random(512).float() / 999, random(512) if has_bias else None, dtype
    tolerance = 2 * torch.finfo(dtype).eps
    expected = reference.int8_matmul(*inputs)
    torch.testing.assert_close(int8_matmul.int8_matmul(*inputs, tile), expected, rtol=tolerance, atol=4 * tolerance)
