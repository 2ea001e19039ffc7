"""torch.compile and CUDA graphs. A small detector on a GPU waits for Python to launch kernels; a graph replays them."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


class _Holder(nn.Module):
    """`make_graphed_callables` replaces the `forward` of what it is given; this keeps it off the model."""

    def __init__(self, model: nn.Module, run: Callable[..., Any]) -> None:
        super().__init__()
        self.model, self.run = model, run

    def forward(self, *inputs: Tensor) -> Any:
        return self.run(*inputs)


class Accelerated:
    """Calls a model through the fastest route that works, prepared once for each set of input shapes.

    With CUDA graphs, outputs live in fixed buffers: use them before the next call.
    """

    def __init__(self, model: nn.Module, compiled: bool, graphs: bool) -> None:
        self.model, self.compiled, self.graphs = model, compiled, graphs
        self.routes: dict[tuple[torch.Size, ...], Callable[..., Any]] = {}
        self.pool = torch.cuda.graph_pool_handle() if graphs else None

    def __call__(self, *inputs: Tensor) -> Any:
        shapes = tuple(tensor.shape for tensor in inputs)
        if shapes not in self.routes:
            self.routes[shapes] = self._prepare(inputs) if self.compiled or self.graphs else self.model
        return self.routes[shapes](*inputs)

    def _prepare(self, inputs: tuple[Tensor, ...]) -> Callable[..., Any]:
        statistics = [buffer.clone() for buffer in self.model.buffers()]  # rehearsals must leave no trace in them
        run: Callable[..., Any] = self.model.__call__
        if self.compiled:
            try:
                compiled = torch.compile(run, dynamic=False, options={"freezing": not self.model.training})
                self._rehearse(compiled, inputs)
                run = compiled
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # no compiler, no Triton, a bug in either: none is a reason to stop
                self.compiled = False
                warnings.warn(f"Going on without torch.compile: {str(error).splitlines()[0]}", stacklevel=1)
        if self.graphs:
            samples = tuple(tensor.clone() for tensor in inputs)
            run = self._capture_training(run, samples) if self.model.training else self._capture(run, samples)
        for buffer, saved in zip(self.model.buffers(), statistics):
            buffer.copy_(saved)
        return run

    def _rehearse(self, run: Callable[..., Any], inputs: tuple[Tensor, ...]) -> None:
        outputs = [leaf for leaf in torch.utils._pytree.tree_leaves(run(*inputs)) if leaf.requires_grad]
        if outputs:  # the backward pass is compiled when it first runs
            gradients = [torch.zeros_like(output) for output in outputs]
            torch.autograd.grad(outputs, list(self.model.parameters()), gradients, allow_unused=True)

    def _capture_training(self, run: Callable[..., Any], samples: tuple[Tensor, ...]) -> Any:
        holder = _Holder(self.model, run)
        return torch.cuda.make_graphed_callables(holder, samples, allow_unused_input=True, pool=self.pool)

    def _capture(self, run: Callable[..., Any], samples: tuple[Tensor, ...]) -> Callable[..., Any]:
        run(*samples)  # fills the caches of constants and of cuDNN's plans
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self.pool, capture_error_mode="thread_local"):
            outputs = run(*samples)

        def replay(*inputs: Tensor) -> Any:
            for sample, tensor in zip(samples, inputs):
                sample.copy_(tensor)
            graph.replay()
            return outputs

        return replay
