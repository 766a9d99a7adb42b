"""Runs a method's loss in ways that it need not know about: compiled, or shared among ranks."""

import math
import re
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from typing import Literal

import torch
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor, nn

from fedssl.data import Batch
from fedssl.methods import Method
from fedssl.models.encoders import Encoder, sync_batch_norm
from fedssl.runtime.ranks import Ranks

Compile = bool | Literal["auto"]

_MAX_COMPILED_SIZES = 3
# The steps after which compiling one batch size has paid for itself, by the type of device.
_STEPS_TO_REPAY = {"cuda": 10_000}
# A CUDA graph is warmed up on the first call, recorded on the second and replayed on the third.
_REHEARSALS = 3


def choose_step(
    model: Method, ranks: Ranks, compile: Compile, steps_by_size: Counter[int]
) -> Callable[[Batch], Tensor] | None:
    """Returns what to call in place of `model.loss`, or None if that is best called as it is.

    Args:
        model: The method.
        ranks: The processes that share each batch.
        compile: Whether to compile. With auto, only the sizes that have enough steps to repay it.
        steps_by_size: How many steps the run takes at each batch size.
    """
    if ranks.size > 1:
        if compile is True:
            _notice(ranks, "A batch that is shared among ranks is not compiled.")
        return SharedBatch(model, ranks)
    needed = _STEPS_TO_REPAY.get(ranks.device.type, math.inf) if compile == "auto" else 0
    common = steps_by_size.most_common(_MAX_COMPILED_SIZES)
    sizes = {size for size, steps in common if steps >= needed}
    return Compiled(model, sizes, ranks.device) if compile and sizes else None


class Compiled:
    """Runs the loss under `torch.compile`, and on a GPU as CUDA graphs, for a few batch sizes.

    Other sizes run eagerly. So does everything once compiling fails, or once the method needs a new
    graph because a Python value changed. So no such value is ever frozen into a graph.
    """

    def __init__(self, model: Method, sizes: set[int], device: torch.device) -> None:
        self.model, self.sizes, self.device = model, sizes, device
        self._view_shape = model.spec.view_shape(model.crops_at(1)[0].size)
        self._compiled_sizes: set[int] = set()
        mode = "reduce-overhead" if device.type == "cuda" else None
        self._loss = torch.compile(model.loss, fullgraph=True, dynamic=False, mode=mode)

    def __call__(self, batch: Batch) -> Tensor:
        # A replay overwrites the memory of the last step's gradients, so they cannot accumulate.
        is_compiled_size = (
            self.model.trainer.accumulate_grad_batches == 1 and len(batch) in self.sizes
        )
        # Views that are still growing would need a graph for each of their sizes.
        if is_compiled_size and batch.views.shape[2:] == self._view_shape:
            try:
                if len(batch) not in self._compiled_sizes:
                    self._rehearse(batch)
                return self._step(batch)
            # A fault of the method's own comes up again below, with a plain traceback.
            except Exception as error:
                self.sizes, name = set(), type(self.model).__name__
                _notice(Ranks(), f"{name} runs without compiling: {_reason(error)}")
        return self.model.loss(batch)

    def _step(self, batch: Batch) -> Tensor:
        """Returns the compiled loss. Only the first call for a batch size may compile."""
        self.model.zero_grad()
        torch.compiler.cudagraph_mark_step_begin()
        is_first = len(batch) not in self._compiled_sizes
        self._compiled_sizes.add(len(batch))
        with torch.compiler.set_stance("default" if is_first else "fail_on_recompile"):
            return self._loss(batch)

    def _rehearse(self, batch: Batch) -> None:
        """Takes a few forward and backward passes that leave no trace in the model.

        The backward pass is compiled and recorded only as it runs, and Lightning runs the real one
        where a failure could not be caught.
        """
        tensors = [t.detach() for t in (*self.model.parameters(), *self.model.buffers())]
        saved = [tensor.clone() for tensor in tensors]
        attributes = dict(vars(self.model))
        try:
            with isolate_rng(include_cuda=self.device.type == "cuda"):
                for _ in range(_REHEARSALS):
                    vars(self.model).update(attributes, _tracked={})
                    loss = self._step(batch)
                    with torch.autocast(self.device.type, enabled=False):
                        loss.backward()
        finally:
            vars(self.model).update(attributes, _tracked={})
            self.model.zero_grad()
            torch._foreach_copy_(tensors, saved)


def _reason(error: Exception) -> str:
    """Returns in one line why compiling failed."""
    cause = getattr(error, "inner_exception", error)
    first_line = str(cause).strip().partition("\n")[0]
    if "fail_on_recompile" not in first_line:
        return f"{type(cause).__name__}: {first_line}"
    # torch gives a guard for each batch size that it has compiled.
    guards = re.findall(r"- \d+/\d+: (?!.*size mismatch)([^#\n]*)", str(cause))
    return f"it reads a value that changes: {guards[0].strip() if guards else 'a shape'}"


class SharedBatch:
    """Runs the loss with each rank encoding only its share of the views.

    The features are gathered before the projection head. The method sees the whole batch, so its
    negatives and that head's BatchNorm are exactly those of one process. The mean of the ranks'
    gradients is then the whole batch's.
    """

    def __init__(self, model: Method, ranks: Ranks) -> None:
        self.model, self.ranks = model, ranks
        self.encoders = [m for m in model.modules() if isinstance(m, Encoder) or m is model.encoder]
        if _batch_norms(model) and ranks.device.type == "cuda":
            for encoder in self.encoders:
                sync_batch_norm(encoder)
        elif _batch_norms(model):
            _notice(
                ranks,
                "BatchNorm needs GPUs to sync: each rank normalises its own share of a batch, so "
                "the result depends on the number of ranks. --norm group does not.",
            )

    def __call__(self, batch: Batch) -> Tensor:
        with ExitStack() as hooks:
            for encoder in self.encoders:
                hooks.enter_context(encoder.register_forward_pre_hook(self._take_share))
                hooks.enter_context(encoder.register_forward_hook(self._gather))
            return self.model.loss(batch)

    def _take_share(self, encoder: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        self._rows = len(inputs[0])
        return tuple(each[self.ranks.share(self._rows)] for each in inputs)

    def _gather(self, encoder: nn.Module, inputs: tuple[Tensor], features: Tensor) -> Tensor:
        return self.ranks.gather_rows(features.float(), self._rows)


def average_gradients(model: nn.Module, ranks: Ranks) -> None:
    """Averages the gradients over the ranks, and the statistics of unsynchronised BatchNorm too.

    That is what DDP does after a backward pass, without wrapping the model anew for each client.
    """
    if ranks.size > 1:
        gradients = [p.grad for p in model.parameters() if p.grad is not None]
        statistics = [
            b for layer in _batch_norms(model) for b in layer.buffers() if b.is_floating_point()
        ]
        ranks.sum_(gradients + statistics, scale=1 / ranks.size)


def _batch_norms(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]


def _notice(ranks: Ranks, text: str) -> None:
    if ranks.rank == 0:
        print(text, flush=True)
