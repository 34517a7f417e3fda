"""The kernels for an upscaler's convolutions and their epilogues give the reference's results."""

import pytest
import torch
from hosting import ON_GPU, error, loaded, noise

DEVICE = "cuda" if ON_GPU else "cpu"


def epilogues(channels, image):
    epilogue, values = loaded("compile.ops.kernels.reference").Epilogue, noise(2, channels, seed=2).to(image)
    residuals = ((image, 0.2), (image.flip(2), 1.0))
    return [
        epilogue(),
        epilogue(values[0], 0.2, False, 0.04, residuals),
        epilogue(values[0], values[1], residuals=residuals[:1]),
        epilogue(values[0], silu=True),
    ]


def images(channels, height, width, seed):
    return noise(2, channels, height, width, seed=seed).to(DEVICE, memory_format=torch.channels_last)


def exactly(function, *inputs):
    return function(*loaded("compile.utils.nested").map_tensors(torch.Tensor.double, inputs))


@pytest.mark.parametrize(("dtype", "channels"), [(torch.float32, 48), (torch.float32, 27), (torch.float16, 16)])
def test_the_epilogues_kernel(dtype, channels):
    sums = images(channels, 5, 7, seed=0).to(dtype)
    for steps in epilogues(channels, images(channels, 5, 7, seed=1).to(dtype)):
        expected = exactly(loaded("compile.ops.kernels.reference").conv_epilogue, sums, steps)
        assert (
            error(loaded("compile.ops.kernels.conv_epilogue").conv_epilogue(sums.clone(), steps), expected)
            < 4 * torch.finfo(dtype).eps
        )


@pytest.mark.skipif(ON_GPU and torch.cuda.get_device_capability() < (8, 0), reason="needs TF32")
@pytest.mark.parametrize(
    ("widths", "channels", "size", "kind"),
    [((32, 16, 16, 16, 32), 16, (3, 2), 1), ((16,), 40, (5, 3), 2), ((16, 16), 16, (1, 66), 3)],
)
def test_the_kernel_that_convolves(widths, channels, size, kind):
    kernel = loaded("compile.ops.kernels.joined_conv")
    parts = [images(width, *size, seed=seed) for seed, width in enumerate(widths)]
    inputs = (
        noise(channels, sum(widths), 3, 3).to(DEVICE) / 9,
        parts,
        epilogues(channels, images(channels, *size, 9))[kind],
    )
    assert kernel.variant(*inputs)
    expected = exactly(loaded("compile.ops.kernels.reference").convolve_joined, *inputs)
    assert error(kernel.convolve_joined(*inputs), expected) < 1.5e-3


def test_it_keeps_to_full_precision_where_the_host_does(monkeypatch):
    inputs = (noise(16, 16, 3, 3).to(DEVICE), [images(16, 2, 2, 0)], loaded("compile.ops.kernels.reference").Epilogue())
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    assert loaded("compile.ops.kernels.joined_conv").variant(*inputs) is None


@pytest.mark.gpu
@pytest.mark.skipif(ON_GPU and torch.cuda.get_device_capability() < (8, 0), reason="needs TF32")
def test_the_kernel_that_convolves_rounds_without_darkening():
    reference = loaded("compile.ops.kernels.reference")
    inputs = (noise(64, 96, 3, 3).cuda(), [images(64, 130, 197, 1), images(32, 130, 197, 2)], reference.Epilogue())
    actual = loaded("compile.ops.kernels.joined_conv").convolve_joined(*inputs)
    expected = exactly(reference.convolve_joined, *inputs)
    assert error(actual, expected) < 4e-4
    assert abs((actual * expected).sum() / expected.square().sum() - 1) < 5e-5
