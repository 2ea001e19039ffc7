"""`forked_ranks.py RANKS PORT SCRIPT WORD...`: the ranks that torchrun would start, with PyTorch imported only once."""

import gc
import multiprocessing
import os
import runpy
import sys
from pathlib import Path

import torch._dynamo  # noqa: F401
import torchvision  # noqa: F401


def run_rank(rank):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    runpy.run_path(sys.argv[0], run_name="__main__")


_, count, port, *sys.argv = sys.argv
sys.path[0] = str(Path(sys.argv[0]).parent)
os.environ.update(WORLD_SIZE=count, LOCAL_WORLD_SIZE=count, MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
gc.freeze()  # or each rank's collections would copy the pages that they share
ranks = [multiprocessing.get_context("fork").Process(target=run_rank, args=[rank]) for rank in range(int(count))]
for process in ranks:
    process.start()
for process in ranks:
    process.join(200)
    process.kill()
sys.exit(max(process.exitcode != 0 for process in ranks))
