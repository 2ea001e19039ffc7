"""Each module against its equations written literally."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from common.layers import Unit, fold, merge_blocks
from ffmde.aifi import sine_positions
from ffmde.atup import AtUP
from ffmde.bbdes import BBDES
from ffmde.cem import CEM
from ffmde.decoder import anchors
from ffmde.deformable import DeformableAttention
from ffmde.lohcs import MSDC
from ffmde.transformer import SelfAttention
from ffmde.tssa import TSSA
from tests.helpers import count, randomise_norms

CPU = torch.device("cpu")


@pytest.mark.parametrize("size", [(8, 8), (7, 5), (1, 1)])
@pytest.mark.parametrize(("inputs", "outputs", "stride"), [(6, 6, 1), (4, 6, 1), (6, 6, 2)])
def test_bbdes_folds_exactly_borders_included(inputs, outputs, stride, size):
    block = randomise_norms(BBDES(inputs, outputs, stride, nn.Identity)).double()
    nn.init.normal_(block.scale_mix.conv.weight)
    x = torch.randn(2, inputs, *size).double()
    assert_close(fold(block)(x), block(x), atol=1e-12, rtol=0)
    assert count(fold(block)) == 9 * inputs * outputs + outputs


def test_tssa_is_its_equations():
    module, x = TSSA().double(), torch.randn(1, 7, 256).double()
    nn.init.uniform_(module.temperature, 0.5, 2)
    w = (x[0] @ module.project.weight.T).view(7, 8, 32).transpose(0, 1)  # [h, n, d]
    unit = w / w.norm(dim=1, keepdim=True).clamp(min=1e-12)
    pi = torch.stack([(module.temperature[:, 0] * (unit[:, n] ** 2).sum(1)).softmax(0) for n in range(7)], 1)
    y = torch.zeros(7, 8, 32).double()
    for h in range(8):
        m = sum(pi[h, n] * w[h, n] ** 2 for n in range(7)) / (pi[h].sum() + 1e-8)
        for n in range(7):
            y[n, h] = -pi[h, n] * w[h, n] / (1 + m)
    assert_close(module(x)[0], module.output(y.flatten(1)))


def test_tssa_costs_in_proportion_to_the_tokens():
    def cost(tokens):
        sizes = []
        hooks = torch.autograd.graph.saved_tensors_hooks(lambda tensor: sizes.append(tensor.numel()), lambda _: None)
        with FlopCounterMode(display=False) as counter, hooks:
            TSSA()(torch.randn(1, tokens, 256))
        return torch.tensor([counter.get_total_flops(), sum(sizes)])

    assert (cost(1200) - cost(800)).equal(cost(800) - cost(400))


def test_tssa_is_finite_in_fp16_on_large_and_on_zero_tokens():
    with torch.autocast("cpu", torch.float16):
        assert TSSA()(torch.stack([torch.zeros(5, 256), 2000 * torch.randn(5, 256)])).isfinite().all()


def test_msdc_equals_the_form_that_shuffles():
    block, x = randomise_norms(MSDC(96, (3, 5, 7))), torch.randn(2, 96, 5, 6)
    parts = [unit(part) for unit, part in zip(block.scales, block.widen(x).split(64, 1))]
    a, b, c, d = torch.stack(parts, 2).flatten(1, 2).split(48, 1)
    shifted = torch.cat([a.roll(1, 2), b.roll(-1, 2), c.roll(1, 3), d.roll(-1, 3)], 1)
    reordered = block.narrow.conv.weight[:, torch.arange(192).view(3, 64).T.flatten()]
    assert_close(block(x), x + block.narrow.norm(F.conv2d(shifted, reordered)))


@pytest.mark.parametrize(("kernels", "size"), [((1, 3, 5), (7, 4)), ((5, 7, 9), (2, 11)), ((3, 5), (1, 1))])
def test_msdc_merges_exactly_edges_included(kernels, size):
    blocks, x = randomise_norms(nn.Sequential(MSDC(24, kernels))).double(), torch.randn(2, 24, *size).double()
    merged = merge_blocks(fold(blocks))
    assert sum(isinstance(module, nn.Conv2d) for module in merged.modules()) == 3
    assert_close(merged(x), blocks(x), atol=1e-12, rtol=0)


def test_an_msdc_that_a_user_has_changed_still_computes_the_same():
    class Doubled(MSDC):
        def forward(self, x):
            return 2 * super().forward(x)

    by_channel = MSDC(24, (1, 3, 5))
    by_channel.widen.activation = nn.PReLU(48)
    nn.init.normal_(by_channel.widen.activation.weight)
    dilated, oblong, dense, tied = (MSDC(24, (1, 3, 5)) for _ in range(4))
    dilated.scales[1].conv = nn.Conv2d(16, 16, 3, padding=2, dilation=2, groups=16, bias=False)
    oblong.scales[1] = Unit(16, 16, (1, 7), groups=16)
    dense.scales[0] = Unit(16, 16, 3)
    blocks = randomise_norms(nn.Sequential(by_channel, Doubled(24, (1, 3, 5)), dilated, oblong, dense, tied, tied))
    blocks, x = blocks.double(), torch.randn(2, 24, 5, 6).double()
    assert_close(merge_blocks(fold(blocks))(x), blocks(x))


def test_atup_is_its_equations_and_folds():
    module, x = randomise_norms(AtUP(8)), torch.randn(2, 8, 3, 5)
    gate = (module.gate(F.adaptive_avg_pool2d(x, 1)) / 6 + 0.5).clamp(0, 1)
    a = F.silu(module.learned.norm(F.conv_transpose2d(x, module.learned.conv.weight, stride=2)))
    b = F.silu(module.interpolated.norm(module.interpolated.conv(F.interpolate(x, scale_factor=2, mode="bilinear"))))
    literal = module.merge(gate * torch.cat([a, b], 1))
    assert_close([module(x), fold(module)(x)], [literal, literal])


def test_cem_is_the_fixed_size_form_at_640():
    widths = (4, 8, 12)
    module, maps = (
        randomise_norms(CEM(widths)).double(),
        [torch.randn(2, c, s, s).double() for c, s in zip(widths, (80, 40, 20))],
    )
    tokens = []
    for embed, x, patch, c in zip(module.embeddings, maps, (8, 4, 2), widths):
        nn.init.normal_(embed.positions)
        kernel = embed.patches.weight.view(c, patch, patch, c).permute(0, 3, 1, 2)
        tokens.append(F.conv2d(F.max_pool2d(x, 5), kernel, embed.patches.bias, patch).flatten(2).mT + embed.positions)
    keys, values = torch.stack(module.key_value(module.norm(torch.cat(tokens, 2))).split(24, 2), 1).split(2, 1)
    for level, t, x, ours in zip(module.levels, tokens, maps, module(maps)):
        queries = torch.stack(level.query(level.query_norm(t)).chunk(2, 2), 1)
        attention = F.instance_norm(queries.mT @ keys / math.sqrt(24)).softmax(-1)
        z = t + level.output((values @ attention.mT).mean(1))
        z = level.output_norm(z + level.feed_forward(level.feed_forward_norm(z)))
        assert_close(ours, x + level.rebuild(F.interpolate(z.mT.unflatten(2, (2, 2)), scale_factor=x.shape[2] // 2)))


def test_self_attention_equals_pytorchs():
    ours, theirs = SelfAttention(), nn.MultiheadAttention(256, 8, batch_first=True)
    theirs.in_proj_weight.data, theirs.out_proj = torch.cat([ours.query_key.weight, ours.value.weight]), ours.output
    x, p, bias = torch.randn(2, 5, 256), torch.randn(2, 5, 256), torch.full((5, 5), -math.inf).triu(1)
    assert_close(ours(x, p, bias), theirs(x + p, x + p, x, attn_mask=bias)[0])


def test_deformable_attention_reads_bilinearly_round_the_box():
    module, shapes = DeformableAttention().double(), [(4, 6), (2, 3), (1, 2)]
    for layer in (module.offsets, module.weights):
        nn.init.normal_(layer.weight, std=0.1)
    query, box, memory = (torch.rand(1, *shape).double() for shape in ((1, 256), (1, 4), (32, 256)))
    offsets, weights = (
        module.offsets(query).view(8, 3, 4, 2),
        module.weights(query).view(8, 12).softmax(1).view(8, 3, 4),
    )
    read = torch.zeros(8, 32).double()
    for level, (values, (h, w)) in enumerate(zip(module.value(memory)[0].split([24, 6, 2]), shapes)):
        for head in range(8):
            for point in range(4):
                x, y = (box[0, 0, :2] + offsets[head, level, point] * box[0, 0, 2:] / 8) * torch.tensor([w, h]) - 0.5
                tent = torch.outer((1 - (torch.arange(h) - y).abs()).relu(), (1 - (torch.arange(w) - x).abs()).relu())
                read[head] += weights[head, level, point] * (tent.flatten() @ values.view(-1, 8, 32)[:, head])
    assert_close(module(query, box, memory, shapes)[0, 0], module.output(read.flatten()))


def test_positions_and_anchors_follow_height_and_width():
    row, column = 3, 20
    position = sine_positions(16, 25, CPU, torch.float32)[row * 25 + column]
    assert_close(position[::64], torch.tensor([math.sin(row), math.cos(row), math.sin(column), math.cos(column)]))
    assert_close(
        anchors(((16, 25),), CPU)[0][row * 25 + column].sigmoid(), torch.tensor([20.5 / 25, 3.5 / 16, 0.05, 0.05])
    )
