"""FSF and FIM against the paper's Algorithms 1 and 2, written out step by step."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from ppfs.blocks import AreaAttention
from ppfs.fim import FIM
from ppfs.fourier import irfft2, rfft2
from ppfs.fsf import FSF

SIZES = [(8, 8), (7, 7), (6, 11), (9, 4), (40, 40), (2, 2)]


def norm_silu(x, norm):
    return F.silu(F.batch_norm(x, None, None, norm.weight, norm.bias, training=True, eps=1e-3))


def algorithm_1(module, spatial):
    spectrum = torch.fft.rfft2(spatial, norm="ortho")
    amplitude, phase = spectrum.abs(), spectrum.angle()
    mask = F.interpolate(module.mask[None, None], spectrum.shape[-2:], mode="bilinear", align_corners=False)
    masked = module.channel_scale[:, None, None] * mask * amplitude
    frequency = torch.fft.irfft2(masked * torch.exp(1j * phase), spatial.shape[-2:], norm="ortho")
    hidden = norm_silu(F.conv2d(torch.cat([spatial, frequency], 1), module.squeeze.conv.weight), module.squeeze.norm)
    alpha = torch.sigmoid(F.conv2d(hidden, module.gate.weight, module.gate.bias))
    return alpha * spatial + (1 - alpha) * frequency


def algorithm_2(module, features):
    channels = features.shape[1]

    def stage(x, layers):
        unit, pointwise = layers
        x = F.conv2d(x, unit.conv.weight, padding=1, groups=channels // unit.conv.weight.shape[1])
        return F.conv2d(norm_silu(x, unit.norm), pointwise.weight, pointwise.bias)

    sobel = torch.tensor([[-1, 0, 1], [-2, 0, 2], [-1, 0, 1]]).double()
    gx, gy = (
        F.conv2d(features.detach(), k.expand(channels, 1, 3, 3), padding=1, groups=channels) for k in (sobel, sobel.T)
    )
    prior = torch.sigmoid(torch.sqrt(gx**2 + gy**2 + 1e-6))
    edges = torch.sigmoid(stage(features, module.predictor))
    loss = ((edges - prior).abs().sum((1, 2, 3)) / features[0].numel()).mean()
    return features + module.gamma * stage(stage(edges * features, module.refine[0]), module.refine[1]), loss


def assert_same_values_and_gradients(module, literal, size):
    module = module.double()
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(0.3 * torch.randn_like(parameter))
    x, probe = torch.randn(2, 8, *size).double().requires_grad_(), torch.randn(2, 8, *size).double()
    results = []
    for output in (module(x), literal(module, x)):
        features, loss = output if isinstance(output, tuple) else (output, 0)
        results.append([output, *torch.autograd.grad((features * probe).sum() + 50 * loss, [x, *module.parameters()])])
    assert_close(*results, atol=1e-8, rtol=1e-8)


@pytest.mark.parametrize("size", SIZES)
def test_fsf_is_algorithm_1(size):
    assert_same_values_and_gradients(FSF(8), algorithm_1, size)


@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize("size", SIZES)
def test_fim_is_algorithm_2(size, dense):
    assert_same_values_and_gradients(FIM(8, dense_predictor=dense), algorithm_2, size)


@pytest.mark.parametrize("size", SIZES)
def test_the_transforms_are_pytorchs(size):
    x = torch.randn(2, 3, *size).double()
    assert_close(torch.complex(*rfft2(x).unbind(1)), torch.fft.rfft2(x, norm="ortho"))
    assert_close(irfft2(rfft2(x), size[1]), x)


def test_fsf_starts_as_the_identity():
    x = torch.randn(2, 8, 5, 6)
    assert_close(FSF(8)(x), x)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("size", [(80, 80), (40, 40), (13, 7)])
def test_the_filter_is_right_in_half_precision(size, dtype, device):
    x, mask = torch.randn(1, 4, *size) + 3, torch.rand(size[0], size[1] // 2 + 1) + 0.5
    exact = torch.fft.irfft2(torch.fft.rfft2(x) * mask, size)
    with torch.autocast(device, dtype):
        rounded = irfft2(mask.to(device, dtype) * rfft2(x.to(device, dtype)), size[1])
    assert (rounded.cpu() - exact).norm() < 0.015 * exact.norm()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_attention_survives_products_that_overflow_fp16_unscaled(device):
    attention = AreaAttention(32, areas=1, heads=1).eval().to(device)
    torch.nn.init.constant_(attention.qkv.norm.bias, 80.0)  # 32 · 80² is three times fp16's largest number
    with torch.autocast(device, torch.float16):
        assert attention(torch.randn(1, 32, 4, 4, device=device)).isfinite().all()
