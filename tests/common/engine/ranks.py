"""Run under torchrun by test_distributed.py: two updates, in which rank 1 has no boxes and then a broken batch."""

import sys

import torch

from common.engine.runtime import join_ranks
from tests.helpers import learner_for, random_batch, tiny

SETTINGS = {
    "ppfs": ["clip_norm=1e9"],
    "ffmde": ["clip_norm=1e9", "cem=false", "bbdes_stages=0", "denoising=0", "optimizer=sgd", "lr=0.01"],
}


def experiment_for(name):
    return tiny(name, "precision=fp32", "batch_size=2", "images_per_step=4", *SETTINGS[name])


def batch_for(rank, name):
    return random_batch(rank, [3, 1] if rank == 0 or name == "ffmde" else [0, 0])


if __name__ == "__main__":
    with join_ranks(experiment_for("ppfs")) as runtime:
        results = {}
        for name in SETTINGS:
            learner = learner_for(experiment_for(name), runtime)
            learner.step(batch_for(runtime.rank, name), 60)
            results[name] = learner.weights.clone()

        learner = learner_for(tiny("ffmde", "precision=fp32"), runtime)
        torch.manual_seed(runtime.rank)
        learner.step(random_batch(runtime.rank, [0, 0] if runtime.rank else [2, 1]), 60)
        results["one without boxes"] = torch.cat([learner.weights, learner.statistics, learner.average.weights])
        if runtime.rank:
            learner.model.backbone.register_forward_hook(lambda _, __, maps: [x * torch.nan for x in maps])
        learner.step(random_batch(0, [1, 1]), 61)
        results["one broken"], results["skipped"] = torch.cat([learner.weights, learner.statistics]), learner.skipped
        torch.save(results, f"{sys.argv[1]}/{runtime.rank}.pt")
