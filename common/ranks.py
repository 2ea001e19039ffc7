"""The processes that torchrun starts, each with a share of every batch. Without it there is one, and all is trivial.

Gradients are averaged over the ranks, so a rank's loss is right if the mean of all of them is the whole batch's loss.
"""

import contextlib
import datetime
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.nn  # imported later, as DDP would, it keeps the group's threads alive and exiting can abort
from torch import Tensor

from common.errors import UserError

Value = TypeVar("Value")
LONGEST_WAIT = datetime.timedelta(hours=1)  # the first rank reads a large data set while the others wait

_joins = itertools.count()
_batch_generator: torch.Generator | None = None  # in step on all ranks; a single process uses PyTorch's own


@contextlib.contextmanager
def join(device: torch.device) -> Iterator[None]:
    """Enter the process group, if torchrun started this process and the caller has not done so."""
    if dist.is_initialized() or not {"RANK", "WORLD_SIZE"} <= os.environ.keys():
        yield
        return
    store, own_rank, count = next(dist.rendezvous("env://", timeout=LONGEST_WAIT))
    # torchrun's store outlives a restart, and with it the dead ranks' addresses. Each attempt gets keys of its own.
    attempt = f"restart-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}-run-{next(_joins)}"
    backend = "nccl" if device.type == "cuda" else "gloo"
    store = dist.PrefixStore(attempt, store)
    dist.init_process_group(backend, store=store, rank=own_rank, world_size=count, timeout=LONGEST_WAIT)
    yield
    dist.destroy_process_group()  # not after an error: it would wait for ranks that are waiting for this one


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def leads() -> bool:
    """Whether this is the rank that prints and writes."""
    return rank() == 0


def gather(value: Value) -> list[Value]:
    """Every rank's value, on every rank."""
    values: list[Any] = [value] * world_size()
    if world_size() > 1:
        dist.all_gather_object(values, value)
    return values


def by_leader(work: Callable[[], Value]) -> Value:
    """Only the first rank does it. All get its result, or its refusal."""
    if world_size() == 1:
        return work()
    outcome: list[Any] = [None]
    try:
        outcome[0] = work() if leads() else None
    except UserError as error:
        outcome[0] = UserError(str(error))
    dist.broadcast_object_list(outcome)
    if isinstance(outcome[0], UserError):
        raise outcome[0]
    return outcome[0]


def wait_for_all() -> None:
    gather(None)


def total(tensor: Tensor) -> Tensor:
    """The sum over the ranks, without a gradient."""
    if world_size() == 1:
        return tensor.detach()
    summed = tensor.detach().clone()
    dist.all_reduce(summed)
    return summed


def mean(tensor: Tensor) -> Tensor:
    return total(tensor) / world_size()


def largest(number: int, device: torch.device) -> int:
    if world_size() == 1:
        return number
    tensor = torch.tensor(number, device=device)
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return int(tensor)


def normaliser(count: Tensor) -> Tensor:
    """What a rank divides its sum by, for the whole batch's sum to be divided by its whole count, or at least by 1."""
    return total(count).clamp(min=1) / world_size()


def seed_epoch(seed: int, epoch: int, device: torch.device) -> None:
    """Seeding by the epoch is what lets a resumed run repeat the model's random draws."""
    global _batch_generator
    batch_seed, *rank_seeds = np.random.SeedSequence([seed, epoch]).generate_state(1 + world_size()).tolist()
    if world_size() == 1:
        torch.manual_seed(batch_seed)
    else:
        torch.manual_seed(rank_seeds[rank()])
        _batch_generator = torch.Generator(device).manual_seed(batch_seed)


def uniform(shape: Sequence[int], device: torch.device) -> Tensor:
    """U[0, 1) with a row for each of this rank's images. An image gets the same numbers with any number of ranks."""
    if world_size() == 1:
        return torch.rand(shape, device=device)
    whole_batch = torch.rand((world_size() * shape[0], *shape[1:]), generator=_batch_generator, device=device)
    return whole_batch.chunk(world_size())[rank()]
