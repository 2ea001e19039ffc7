"""torch.compile and CUDA graphs. A small detector on a GPU waits for Python to launch kernels; a graph replays them."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from common.errors import UserError


class Accelerated:
    """Calls a model compiled, captured, both or neither, prepared once for each set of input shapes.

    With CUDA graphs, outputs live in fixed buffers: use them before the next call.
    """

    def __init__(self, model: nn.Module, compiled: bool, graphs: bool) -> None:
        self.model, self.compiled = model, compiled
        self.routes: dict[tuple[torch.Size, ...], Callable[..., Any]] = {}
        # Graphs share their memory only if they are captured on one stream.
        self.capture = (torch.cuda.graph_pool_handle(), torch.cuda.Stream()) if graphs else None

    def __call__(self, *inputs: Tensor) -> Any:
        shapes = tuple(tensor.shape for tensor in inputs)
        if shapes not in self.routes:
            self.routes[shapes] = self._prepare(inputs) if self.compiled or self.capture else self.model
        return self.routes[shapes](*inputs)

    def _prepare(self, inputs: tuple[Tensor, ...]) -> Callable[..., Any]:
        statistics = [buffer.clone() for buffer in self.model.buffers()]  # rehearsals must leave no trace in them
        parameters = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        run: Callable[..., Any] = self.model
        if self.compiled:
            with _optional("torch.compile"):
                from torch._inductor import config

                self.compiled, compiled = False, torch.compile(self.model, dynamic=False)
                with config.patch(freezing=not self.model.training):
                    _rehearse(compiled, inputs, parameters)
                self.compiled, run = True, compiled
        if self.capture:
            try:
                run = Graphed(run, inputs, parameters, *self.capture)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # the stream and the random generator are left capturing, so nothing can go on
                raise UserError(
                    f"The model cannot be captured as a CUDA graph: {_in_one_line(error)}\n"
                    "Give the same command with cuda_graphs=false (and --resume, if it trains)."
                ) from error
        for buffer, saved in zip(self.model.buffers(), statistics):
            buffer.copy_(saved)
        return run


@contextlib.contextmanager
def _optional(what: str) -> Iterator[None]:
    """No compiler and no Triton are no reason to stop."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        warnings.warn(f"Going on without {what}: {_in_one_line(error)}", stacklevel=1)


def _in_one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:200]


def _rehearse(run: Callable[..., Any], inputs: tuple[Tensor, ...], parameters: list[nn.Parameter]) -> None:
    """One pass each way, in which kernels are compiled or chosen and constants are cached."""
    if outputs := [leaf for leaf in tree_leaves(run(*inputs)) if leaf.requires_grad]:
        _gradients(outputs, parameters, [torch.zeros_like(output) for output in outputs])


def _gradients(outputs: list[Tensor], parameters: list[nn.Parameter], seeds: list[Tensor]) -> list[Tensor]:
    with torch.autocast(outputs[0].device.type, enabled=False):
        return list(torch.autograd.grad(outputs, parameters, seeds, materialize_grads=True))


class Graphed:
    """A forward graph and, in training, a backward graph that adds into the parameters' `grad`.

    `torch.cuda.make_graphed_callables` would do, but its capture fails if another thread is pinning a batch.
    """

    def __init__(
        self, run: Callable[..., Any], inputs: tuple[Tensor, ...], parameters: list[Any], pool: Any, stream: Any
    ) -> None:
        self.inputs = tuple(tensor.clone() for tensor in inputs)
        self.forward, self.backward = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            _rehearse(run, self.inputs, parameters)
        with torch.cuda.graph(self.forward, pool, stream, "thread_local"):
            leaves, self.structure = tree_flatten(run(*self.inputs))
        self.outputs, self.learned = [leaf.detach() for leaf in leaves], [leaf.requires_grad for leaf in leaves]
        if learned := [leaf for leaf in leaves if leaf.requires_grad]:
            self.seeds = [torch.zeros_like(leaf) for leaf in learned]
            with torch.cuda.graph(self.backward, pool, stream, "thread_local"):
                torch._foreach_add_([weight.grad for weight in parameters], _gradients(learned, parameters, self.seeds))

    def __call__(self, *inputs: Tensor) -> Any:
        for captured, tensor in zip(self.inputs, inputs):
            captured.copy_(tensor)
        self.forward.replay()
        attached = iter(_Replay.apply(self, torch.empty(0, requires_grad=True)) if any(self.learned) else ())
        leaves = [next(attached) if learned else output for output, learned in zip(self.outputs, self.learned)]
        return tree_unflatten(leaves, self.structure)


class _Replay(torch.autograd.Function):
    """Stands for the whole model in autograd's record of a step."""

    @staticmethod
    def forward(context: Any, graphed: Graphed, _: Tensor) -> tuple[Tensor, ...]:
        context.graphed = graphed
        return tuple(output.detach() for output, learned in zip(graphed.outputs, graphed.learned) if learned)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[None, None]:
        for seed, gradient in zip(context.graphed.seeds, gradients):
            seed.copy_(gradient)
        context.graphed.backward.replay()
        return None, None
