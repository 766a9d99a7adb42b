"""FedCA (arXiv 2010.08982). An approximation: no code of its authors could be checked."""

import copy
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fedssl.data import Batch, Batches, BatchPlan, Pixels
from fedssl.evaluation import embed
from fedssl.federation import Average, Client, Message, Round, Site, Update, Uploads, Weights
from fedssl.losses.numerics import refilled, unit
from fedssl.methods import SimCLR
from fedssl.options.limits import BelowOne, Count, NonNegative


class DictionaryCL(SimCLR):
    """One view picks out the other among the batch and a dictionary of projections. On public
    images, features and projections are drawn to those of an alignment model.

    Args:
        alignment: The weight of those squared distances.
    """

    def __init__(self, alignment: NonNegative[float] = 0.01, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.alignment = alignment
        # FedCA sets both on each visit. The second holds public images, and h and z for each.
        self.dictionary: Tensor | None = None
        self.public: tuple[Pixels, Tensor] | None = None

    def objective(self, z1: Tensor, z2: Tensor) -> Tensor:
        keys = unit(z2) if self.dictionary is None else torch.cat([unit(z2), self.dictionary])
        positives = torch.arange(len(z1), device=z1.device)
        return F.cross_entropy(unit(z1) @ keys.T / self.temperature, positives)

    def loss(self, batch: Batch) -> Tensor:
        loss = super().loss(batch)
        if self.public is None:
            return loss
        images, targets = self.public
        rows = torch.randperm(len(images), device=images.device)[: max(len(batch), 2)]
        features = self.encoder(images[rows] / 255)
        outputs = torch.cat([features, self.projector(features)], dim=1).float()
        return loss + self.alignment * (outputs - targets[rows]).square().sum(dim=1).mean()


class FedCA(Average):
    """Clients send up running means of their projections, from which the dictionary is drawn.

    Args:
        dictionary_size: The most rows that go down.
        momentum: The share of an image's running mean that each visit keeps.
        pretrain_steps: Steps of Adam in which the server trains the alignment model, once.
    """

    needs_single_updates = True
    keeps_state = True
    needs_method = DictionaryCL
    needs_public_images = True

    def __init__(
        self,
        dictionary_size: NonNegative[int] = 1024,
        momentum: BelowOne[float] = 0.5,
        pretrain_steps: Count[int] = 200,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.dictionary_size, self.momentum = dictionary_size, momentum
        self.pretrain_steps = pretrain_steps

    def run_round(self, round: Round) -> Weights:
        if not round.state:
            round.state["has_targets"] = torch.zeros(len(round.clients), dtype=torch.bool)
            if round.method.alignment:
                round.state["targets"] = self.alignment_targets(round)
        return super().run_round(round)

    def alignment_targets(self, round: Round) -> Tensor:
        """Features and projections of the public images, from a model trained on those alone."""
        model, public = copy.deepcopy(round.method).train(), round.public
        optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
        steps = BatchPlan(128, steps=self.pretrain_steps).draw(np.arange(len(public)), round.rng)
        for batch in Batches(public, steps, round.views, round.rng):
            optimizer.zero_grad()
            model.objective(*model.projector(model(batch.views.flatten(0, 1))).chunk(2)).backward()
            optimizer.step()
        return torch.cat([embed(model.encoder, public), embed(model.online(), public)], dim=1)

    def send(self, round: Round, client: Client) -> Message:
        is_known = round.state["has_targets"][client.id]
        names = ["dictionary"] if is_known else ["dictionary", "targets"]
        extras = {name: round.state[name] for name in names if name in round.state}
        return Message(round.weights, extras)

    def download(self, site: Site) -> None:
        model, extras = site.model_as(DictionaryCL), site.received.extras
        site.state |= {"targets": extras["targets"]} if "targets" in extras else {}
        model.dictionary = refilled(model.dictionary, extras.get("dictionary"))
        if model.alignment:
            held = model.public[1] if model.public else None
            model.public = site.public, refilled(held, site.state["targets"])

    def upload(self, site: Site) -> Update:
        update, fresh = super().upload(site), embed(site.model.online(), site.images)
        site.state["Z"] = self.momentum * site.state.get("Z", 0.0) + (1 - self.momentum) * fresh
        return replace(update, extras={"Z": unit(site.state["Z"])})

    def aggregate(self, round: Round, uploads: Uploads) -> Weights:
        mean = uploads.mean()
        pooled = torch.cat([extras["Z"] for extras in uploads.extras.values()])
        drawn = round.rng.permutation(len(pooled))[: self.dictionary_size]
        round.state["dictionary"] = pooled[drawn]
        round.state["has_targets"][list(uploads.extras)] = True
        return mean
