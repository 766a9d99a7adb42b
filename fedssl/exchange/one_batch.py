"""Simulates a whole cohort in one training step, which is far quicker on a GPU (`--one_batch`).

A GPU pays more for each call than for the size of a small client's batch. If every client takes one
SGD step from the same weights, the mean of their steps is one step on the mean of their losses.
`federation/shortcuts.py` checks the conditions under which that holds.

A `Batch` here is stacked: each of its tensors has a first dimension for the K clients.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fedssl.data import Batch
from fedssl.data.batches import stacked
from fedssl.exchange.query import Delivery
from fedssl.exchange.simulator import Simulator, reply_with
from fedssl.exchange.steps.base import Replies, Reply
from fedssl.methods.cohort import Recording
from fedssl.runtime.devices import to_device
from fedssl.site.messages import Client, Update
from fedssl.site.passes import FirstPass
from fedssl.site.site import IMAGES, Site
from fedssl.site.tape import Tape
from fedssl.site.weights import Weights


class _PerClient(NamedTuple):
    """The results of each client's loss. Every tensor has a first dimension for the K clients.

    Attributes:
        losses: The K losses.
        tracked: The metrics that the loss tracked.
        recorded: The values that it gave to `cohort_mean`, if those were being recorded.
        running_statistics: The buffers of the BatchNorm layers in the projection heads, after it.
    """

    losses: Tensor
    tracked: Weights
    recorded: Weights
    running_statistics: Weights


class OneBatch(Simulator):
    """A simulator that runs all the clients of a query at once, and sends one reply for them all.

    The views go through the encoder together, and `torch.vmap` takes each client's loss from its
    own features. If that fails, as for lack of memory, the clients go back to taking turns.

    Attributes:
        weigh: Returns how much a client's update counts.
        works: Whether running the clients at once has not failed so far.
    """

    def __init__(self, weigh: Callable[[Client], int], *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.weigh, self.works = weigh, True
        # The pass of the query for statistics, for the update that follows it.
        self._kept_pass: dict[tuple[int, ...], FirstPass] = {}

    def replies(self, delivery: Delivery, queue: Sequence[Client]) -> Replies:
        """Returns one reply for all the clients, or one for each if they cannot run at once."""
        if not delivery.query.uses_client_model:
            return super().replies(delivery, queue)
        if self.works:
            try:
                if first := self._first_pass(delivery, queue):
                    return iter([self._answer(delivery, queue, first)])
            # A fault of the method's own comes up again below, with a plain traceback.
            except Exception as error:
                self.works, reason = False, str(error).strip().partition("\n")[0]
                print(f"The clients take turns, as one batch of them all failed: {reason}")
                self.trainers[0].model.take_tracked()
        self._kept_pass = {}
        return super().replies(delivery, queue)

    def _first_pass(self, delivery: Delivery, queue: Sequence[Client]) -> FirstPass | None:
        """Returns the clients' stacked batch with a `Tape`, or None if their batch sizes differ.

        The tape keeps the encoder's forward pass for reuse. If the query for the cohort's
        statistics has just made a pass for the same clients, that pass is returned.
        """
        kept, self._kept_pass = self._kept_pass.get(_cohort_key(delivery, queue)), {}
        if kept:
            return kept
        batches = [
            self.site(client, delivery.messages[client], delivery.progress).batches()
            for client in queue
        ]
        sizes = {tuple(map(len, each.steps)) for each in batches}
        if len(sizes) != 1 or not any(sizes):
            return None
        return FirstPass(stacked(batches), Tape(self.trainers[0].model.encoder))

    def _answer(self, delivery: Delivery, clients: Sequence[Client], first: FirstPass) -> Reply:
        """Returns one reply that stands for the weighted mean of all these clients' answers."""
        sender = clients[0]
        site = self.site(clients[0], delivery.messages[sender], delivery.progress)
        weights, sizes = list(map(self.weigh, clients)), [len(client.rows) for client in clients]
        site.played_together = clients
        site.load(site.received.weights)
        # 2 x K: each client's share in the update, and in the metrics.
        shares = torch.tensor([weights, sizes], dtype=torch.float32)
        shares = to_device(shares / shares.sum(dim=1, keepdim=True), site.model.device)
        images = first.batch.indices.numel()
        if delivery.query.is_update:
            site.first_passes = [first]
            with site.model.using(loss=partial(self._loss, shares)):
                site.fit()
            update, site.images_seen = Update(sender, site.change(), sum(weights)), images
        else:
            self._kept_pass = {_cohort_key(delivery, clients): first}
            extras = {IMAGES: torch.tensor(images, dtype=torch.float64)}
            update = Update(sender, self._record(site, first, shares[0]), sum(weights), extras)
        return reply_with(update, site, delivery.steps)

    def _record(self, site: Site, first: FirstPass, shares: Tensor) -> Weights:
        """Runs the losses to record what they pass to `cohort_mean`, and returns its means.

        Each is averaged over the K clients, weighted by `shares`.
        """
        assert first.tape is not None
        site.trainer.start_round(site.progress)
        with first.tape.playing(), site.precision():
            values = self._run_each_loss(first.batch, Recording()).recorded
        return {name: torch.tensordot(shares, value, dims=1) for name, value in values.items()}

    def _loss(self, shares: Tensor, batch: Batch) -> Tensor:
        """Returns a scalar with the gradient of the clients' mean update, and the value to log.

        `shares` is 2 x K: how much each client counts in the update, and in the metrics.
        """
        model, (update_shares, metric_shares) = self.trainers[0].model, shares
        results = self._run_each_loss(batch, None)
        for name, rows in results.running_statistics.items():  # the server would take this mean
            model.get_buffer(name).data.copy_((rows.T * update_shares).sum(dim=1))
        # Products and sums, because autocast would round a matrix product.
        for name, values in results.tracked.items():
            model.track(name, (to_device(values.detach(), model.device) * metric_shares).sum())
        step_loss, logged_loss = (results.losses * shares).sum(dim=1)
        return step_loss + (logged_loss - step_loss).detach()

    def _run_each_loss(self, batch: Batch, recording: Recording | None) -> _PerClient:
        """Encodes all views together, and then runs the method's loss on each client's features.

        With a `recording`, the values of `cohort_mean` are noted instead of being averaged.
        """
        model = self.trainers[0].model

        def loss(
            features: Tensor, buffers: Weights, *parts: Tensor
        ) -> tuple[Tensor, Weights, Weights]:
            """Returns one client's loss, with what it tracked and what it recorded."""
            views, indices, labels, client = parts
            with (
                model.using(cohort=recording or model.context.cohort),
                _with_buffers(model, buffers),
            ):
                own_batch = replace(
                    batch, views=views, indices=indices, labels=labels, client=client
                )
                value = model.loss_of(features, own_batch)
            return value, model.take_tracked(), recording.values if recording else {}

        features = model.encoder(batch.views.flatten(0, 2)).unflatten(0, (len(batch), -1))
        statistics = {name: t.repeat(len(batch), 1) for name, t in _running_statistics(model)}
        parts = batch.views, batch.indices, batch.labels, batch.client
        return _PerClient(*torch.vmap(loss)(features, statistics, *parts), statistics)


def _cohort_key(delivery: Delivery, clients: Sequence[Client]) -> tuple[int, ...]:
    return delivery.progress.done, *(client.id for client in clients)


def _running_statistics(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yields the buffers of the projection heads' BatchNorm, of which each client needs its own."""
    for prefix, layer in model.named_modules():
        if isinstance(layer, nn.BatchNorm1d) and layer.training:
            buffers = layer.named_buffers(prefix)
            yield from ((name, buffer) for name, buffer in buffers if buffer.is_floating_point())


@contextmanager
def _with_buffers(model: nn.Module, buffers: Weights) -> Iterator[None]:
    """Within the block, the model uses these tensors in place of the buffers of the same names."""

    def put(tensors: Weights) -> None:
        for name, tensor in tensors.items():
            layer, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(layer), attribute, tensor)

    before = {name: model.get_buffer(name) for name in buffers}
    with ExitStack() as stack:
        stack.callback(put, before)
        put(buffers)
        # Under `vmap`, BatchNorm does not take bf16 inputs beside its float32 statistics.
        for layer in {name.rpartition(".")[0] for name in buffers}:
            hook = model.get_submodule(layer).register_forward_pre_hook(lambda _, x: x[0].float())
            stack.enter_context(hook)
        yield
