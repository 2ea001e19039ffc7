"""What test_distributed.py runs, alone and on several ranks: first updates, and then awkward batches."""

import sys

import torch
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from common import ranks
from common.data.loader import pad_targets
from common.detector import Batch
from common.errors import UserError
from tests.helpers import PLAINEST, as_vector, learner_for, random_batch, snapshot, tiny, update

PLAIN_DESCENT = ["precision=fp32", "optimizer=sgd", "lr=0.01", "clip_norm=1e9", "weight_decay=0"]
# The ranks' box counts differ, as do their fullest images, and with four ranks one has none.
COUNTS = [[5, 1, 0, 0, 2, 1, 0, 1], [0, 1, 1, 1, 0, 0, 4, 3]]
CASES = {"ppfs": ["architecture=yolov8"], "ffmde": [], "yolov10n": ["backbone=timm:test_efficientnet"]}


def own_share(batch):
    """As the loader gives it: padded to the rank's own fullest image."""
    pixels, boxes, labels, valid = (x.chunk(ranks.world_size())[ranks.rank()] for x in batch[:4])
    rows = [torch.column_stack([b[v], k[v]]).tolist() for b, k, v in zip(boxes, labels, valid)]
    return Batch(pixels, *pad_targets(rows))


def first_update(name):
    """Of two accumulated batches: the change in the weights, the statistics, and the losses."""
    learner = learner_for(tiny(name, *PLAIN_DESCENT, "batch_size=8", *CASES[name]))
    before = as_vector(learner.model.parameters())
    ranks.seed_epoch(0, 0, torch.device("cpu"))
    batches = (own_share(random_batch(seed, counts)) for seed, counts in enumerate(COUNTS))
    losses = ranks.mean(as_vector(learner.update(batches, range(60, 62))[0].values()))
    return as_vector(learner.model.parameters()) - before, learner.statistics.values.clone(), losses


def exchanges(batches):
    learner, calls = learner_for(tiny("ppfs", *PLAINEST)), []
    learner.objective.register_comm_hook(
        None, lambda _, bucket: calls.append(bucket.is_last()) or allreduce_hook(None, bucket)
    )
    learner.update((random_batch(0, [1, 1]) for _ in range(batches)), range(batches))
    return sum(calls)


def told_by_the_leader():
    """Its rank, and whether its refusal arrived."""

    def refuse():
        raise UserError(f"from rank {ranks.rank()}")

    try:
        ranks.by_leader(refuse)
    except UserError as error:
        return torch.tensor([ranks.by_leader(ranks.rank), str(error) == "from rank 0"])


def awkward_batches():
    learner, results = learner_for(tiny("rtdetr_r18", "precision=fp32", "sync_batchnorm=false")), {}
    for step in range(2):
        ranks.seed_epoch(0, step, torch.device("cpu"))
        update(learner, random_batch(ranks.rank(), [0, 0] if ranks.rank() or step else [2, 1]), 60)
    results["without boxes"] = as_vector([*snapshot(learner.model).values(), *snapshot(learner.average.model).values()])
    if ranks.rank():
        learner.model.backbone.register_forward_hook(lambda _, __, maps: [x * torch.nan for x in maps])
    update(learner, random_batch(0, [1, 1]), 61)
    return results | {"one broken": as_vector(snapshot(learner.model).values()), "skipped": learner.skipped}


if __name__ == "__main__":
    with ranks.join(torch.device("cpu")):
        if ranks.world_size() == 2:
            results = awkward_batches() | {"exchanges": exchanges(3), "told": told_by_the_leader()}
        else:
            results = {name: first_update(name) for name in CASES}
        if ranks.rank() < 2:
            torch.save(results, f"{sys.argv[1]}/{ranks.rank()}.pt")
