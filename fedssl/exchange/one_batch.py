"""Plays a whole cohort in one step, for a device that pays for each call more than for its size."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fedssl.data import Batch
from fedssl.data.batches import stacked
from fedssl.exchange.query import Delivery
from fedssl.exchange.simulator import Simulator, sent_up
from fedssl.exchange.steps.base import Replies, Reply
from fedssl.methods.cohort import Recording
from fedssl.runtime.devices import to_device
from fedssl.site.messages import Client, Update
from fedssl.site.passes import FirstPass
from fedssl.site.site import IMAGES, Site
from fedssl.site.tape import Tape
from fedssl.site.weights import Weights


class OneBatch(Simulator):
    """One SGD step on the weighted mean of the clients' losses is the mean of their steps.

    The views go through the encoder together, and `torch.vmap` takes each client's loss from its
    own features. If that fails, as for lack of memory, the clients go back to taking turns.
    """

    def __init__(self, weigh: Callable[[Client], int], *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.weigh, self.works = weigh, True
        self._first: dict[tuple[int, ...], FirstPass] = {}

    def replies(self, delivery: Delivery, queue: Sequence[Client]) -> Replies:
        if delivery.query.is_question:
            return super().replies(delivery, queue)
        sites = [self.site(c, delivery.messages[c.id], delivery.progress) for c in queue]
        sizes = {tuple(map(len, site.batches().steps)) for site in sites}
        if self.works and len(sizes) == 1 and any(sizes):
            try:
                return iter([self._answer(delivery, sites)])
            # A fault of the method's own comes up again below, with a plain traceback.
            except Exception as error:
                self.works, reason = False, str(error).strip().partition("\n")[0]
                print(f"The clients take turns, as one batch of them all failed: {reason}")
                self.trainers[0].model.take_tracked()
        self._first = {}
        return super().replies(delivery, queue)

    def _answer(self, delivery: Delivery, sites: list[Site]) -> Reply:
        clients, site = [each.client for each in sites], sites[0]
        ids, weights = tuple(client.id for client in clients), list(map(self.weigh, clients))
        key, sizes = (delivery.progress.done, *ids), [len(client.rows) for client in clients]
        first, self._first = self._first.get(key), {}
        site.together = clients
        site.load(site.received.weights)
        if first is None:
            first = FirstPass(stacked([each.batches() for each in sites]), Tape(site.model.encoder))
        shares = torch.tensor([weights, sizes], dtype=torch.float32)
        shares = to_device(shares / shares.sum(dim=1, keepdim=True), site.model.device)
        images = first.batch.indices.numel()
        if delivery.query.is_update:
            site.first_passes = [first]
            with site.model.using(loss=partial(self._loss, shares)):
                site.fit()
            update, site.images_seen = Update(ids[0], site.change(), sum(weights)), images
        else:
            self._first = {key: first}
            extras = {IMAGES: torch.tensor(images, dtype=torch.float64)}
            update = Update(ids[0], self._record(site, first, shares[0]), sum(weights), extras)
        return sent_up(update, site, delivery.steps)

    def _record(self, site: Site, first: FirstPass, shares: Tensor) -> Weights:
        assert first.tape is not None
        site.trainer.start(site.progress)
        with first.tape.playing(), site.precision():
            values = self._each_client(first.batch, Recording())[2]
        return {name: torch.tensordot(shares, value, dims=1) for name, value in values.items()}

    def _loss(self, shares: Tensor, batch: Batch) -> Tensor:
        model = self.trainers[0].model
        losses, tracked, _ = self._each_client(batch, None)
        # Products and sums, because autocast would round a matrix product.
        for name, values in tracked.items():
            model.track(name, (to_device(values.detach(), model.device) * shares[1]).sum())
        step_loss, logged_loss = (losses * shares).sum(dim=1)
        return step_loss + (logged_loss - step_loss).detach()

    def _each_client(
        self, batch: Batch, recording: Recording | None
    ) -> tuple[Tensor, Weights, Weights]:
        """Each client's loss, what it tracked and what it recorded, a row for each."""
        model = self.trainers[0].model

        def loss(features: Tensor, *parts: Tensor) -> tuple[Tensor, Weights, Weights]:
            views, indices, labels, client = parts
            with model.using(cohort=recording or model.context.cohort):
                own = replace(batch, views=views, indices=indices, labels=labels, client=client)
                value = model.loss_of(features, own)
            return value, model.take_tracked(), recording.values if recording else {}

        features = model.encoder(batch.views.flatten(0, 2)).unflatten(0, (len(batch), -1))
        return torch.vmap(loss)(features, batch.views, batch.indices, batch.labels, batch.client)
