"""`python -m tests.faster_forms`: each of our own forms, timed in turns with the plain one that it stands in for."""

import copy
import math
import statistics
import time

import torch
import torch.nn.functional as F

from common.layers import attend, fold, merge_blocks
from common.runtime import Runtime
from common.settings import RuntimeSettings
from common.store.experiment_files import load_experiment
from common.training.muon import Muon
from common.training.statistics import RunningStatistics, statistics_of
from ffmde.atup import BilinearUnit
from ffmde.cem import standardised_products
from ffmde.lohcs import MSDC, shift
from ppfs.experiment import PPFSExperiment
from ppfs.fourier import irfft2, rfft2


def feature_map(*shape):
    return torch.randn(*shape).to(torch.bfloat16, memory_format=torch.channels_last)


def fourier():
    x, mask = feature_map(1, 128, 80, 80), torch.rand(80, 41)
    return (
        lambda: irfft2(mask.bfloat16() * rfft2(x), 80),
        lambda: torch.fft.irfft2(mask * torch.fft.rfft2(x.float())).to(x.dtype, memory_format=torch.channels_last),
    )


def attention():
    query, key, value = torch.randn(3, 4, 4, 400, 32).bfloat16()
    return lambda: attend(query, key, value), lambda: F.scaled_dot_product_attention(query, key, value)


def cem_norm():
    query, key = torch.randn(4, 2, 4, 512), torch.randn(4, 2, 4, 896)
    return lambda: standardised_products(query, key), lambda: F.instance_norm(query.mT @ key / math.sqrt(896))


def msdc_shuffle():
    x = feature_map(1, 192, 80, 80)
    return lambda: shift(x, 3), lambda: shift(F.channel_shuffle(x, 3))


def msdc_merged():
    plain = fold(torch.nn.Sequential(MSDC(96, (3, 5, 7)))).to(torch.bfloat16, memory_format=torch.channels_last)
    merged, x = merge_blocks(copy.deepcopy(plain)).to(memory_format=torch.channels_last), feature_map(1, 96, 40, 40)
    return lambda: merged(x), lambda: plain(x)


def atup_order():
    x, unit = feature_map(1, 192, 40, 40), BilinearUnit(192, 96).bfloat16()
    return lambda: unit.enlarge(unit.conv(x)), lambda: unit.conv(unit.enlarge(x))


def muon():
    model = (
        PPFSExperiment(architecture="yolov8", scale="n", fsf=False, fim=False)
        .build_model(3)
        .to(memory_format=torch.channels_last)
    )
    weights = [weight for weight in model.parameters() if weight.ndim == 4]
    matrices = [weight.flatten(1).clone() for weight in weights]
    for tensor in weights + matrices:
        tensor.grad = torch.randn_like(tensor)
    ours = Muon([{"params": weights}], 1e-3, 0.9)
    return torch.autocast("cpu", torch.bfloat16)(lambda: ours.step()), torch.optim.Muon(matrices).step


def running_statistics():
    model, broken = load_experiment("ppfs").build_model(3), torch.tensor(False)
    pairs = [(buffer, buffer.clone()) for _, buffer in statistics_of(model)]
    flat = RunningStatistics(model)
    return (
        lambda: flat.keep_unless(broken),
        lambda: [kept.copy_(buffer.copy_(torch.where(broken, kept, buffer))) for buffer, kept in pairs],
    )


def seconds(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


if __name__ == "__main__":
    print(Runtime.choose(RuntimeSettings(device="cpu")))
    torch.set_grad_enabled(False)
    for case in (fourier, attention, cem_norm, msdc_shuffle, msdc_merged, atup_order, muon, running_statistics):
        forms = case()
        ours, plain = (1e3 * statistics.median(taken) for taken in zip(*([*map(seconds, forms)] for _ in range(60))))
        print(f"{case.__name__:<20} ours {ours:.2f} ms, plain {plain:.2f} ms: {plain / ours:.1f}×")
