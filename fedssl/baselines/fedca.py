"""FedCA (arXiv 2010.08982). This is an approximation, as no code of its authors was at hand."""

import copy
from dataclasses import replace
from typing import Annotated, Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fedssl.data import Batch, Batches, BatchPlan, Pixels
from fedssl.data.pixels import as_inputs
from fedssl.evaluation import embed
from fedssl.federation import Average, Client, Message, Round, Site, Update, Uploads, Weights
from fedssl.losses.numerics import refilled, unit
from fedssl.methods import SimCLR
from fedssl.options.limits import BelowOne, Count, NonNegative
from fedssl.options.marks import NEEDS_AN_ALGORITHM


class DictionaryCL(SimCLR):
    """The method of `FedCA`: contrastive learning with a shared dictionary of negatives.

    Each first view must pick out its second view from among the batch and the dictionary, which
    holds projections of all clients' images. On a batch of public images, the features and
    projections are also drawn to those of an alignment model, which is the same for all clients.

    Args:
        alignment: The weight of the squared distance from the alignment model's outputs.
    """

    def __init__(
        self, alignment: Annotated[NonNegative[float], NEEDS_AN_ALGORITHM] = 0.01, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.alignment = alignment
        # FedCA sets both on each visit. The second holds the public images, and for each of them
        # the alignment model's features and projection, side by side.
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
        features = self.encoder(as_inputs(images[rows]))
        outputs = torch.cat([features, self.projector(features)], dim=1).float()
        return loss + self.alignment * (outputs - targets[rows]).square().sum(dim=1).mean()


class FedCA(Average):
    """Federated contrastive averaging with a dictionary and alignment (arXiv 2010.08982).

    Each client keeps a running mean of the projection of each of its images, and sends those with
    its update. The server draws the next round's dictionary of negatives from them. Before the
    first round it trains the alignment model on the public images.

    Args:
        dictionary_size: The most projections in the dictionary.
        momentum: The share of an image's running mean that each visit keeps.
        pretrain_steps: Steps of Adam in which the server trains the alignment model, once.

    Example:
        >>> import fedssl
        >>> from fedssl.baselines import DictionaryCL, FedCA
        >>> data = fedssl.ImageData("demo", limit=100, public_fraction=0.2)
        >>> method = DictionaryCL(encoder="tiny_cnn")
        >>> clients = fedssl.IID(clients=4)
        >>> federation = fedssl.Federation(method, data, partition=clients, algorithm=FedCA())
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
        """Trains the alignment model on the P public images, and returns its outputs for them.

        The result is P x (features + projection).
        """
        model, public = copy.deepcopy(round.method).train(), round.public
        optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
        steps = BatchPlan(128, steps=self.pretrain_steps).draw(np.arange(len(public)), round.rng)
        for batch in Batches(public, steps, round.views, round.rng):
            optimizer.zero_grad()
            z1, z2 = model.projector(model(batch.views.flatten(0, 1))).chunk(2)
            model.objective(z1, z2).backward()
            optimizer.step()
        return torch.cat([embed(model.encoder, public), embed(model.online(), public)], dim=1)

    def send(self, round: Round, client: Client) -> Message:
        """Sends the weights and the dictionary, and to a new client the alignment targets too."""
        has_targets = round.state["has_targets"][client.id]
        names = ["dictionary"] if has_targets else ["dictionary", "targets"]
        extras = {name: round.state[name] for name in names if name in round.state}
        return Message(round.weights, extras)

    def download(self, site: Site) -> None:
        model, extras = site.model_as(DictionaryCL), site.received.extras
        if "targets" in extras:
            site.state["targets"] = extras["targets"]
        model.dictionary = refilled(model.dictionary, extras.get("dictionary"))
        if model.alignment:
            old_targets = model.public[1] if model.public else None
            model.public = site.public, refilled(old_targets, site.state["targets"])

    def upload(self, site: Site) -> Update:
        """Adds "Z" to the update: N x D running means of the projections, at unit length."""
        update, projections = super().upload(site), embed(site.model.online(), site.images)
        old_means = site.state.get("Z", 0.0)
        site.state["Z"] = self.momentum * old_means + (1 - self.momentum) * projections
        return replace(update, extras={"Z": unit(site.state["Z"])})

    def aggregate(self, round: Round, uploads: Uploads) -> Weights:
        mean = uploads.mean()
        pooled = torch.cat([extras["Z"] for extras in uploads.extras.values()])
        drawn = round.rng.permutation(len(pooled))[: self.dictionary_size]
        round.state["dictionary"] = pooled[drawn]
        round.state["has_targets"][list(uploads.extras)] = True
        return mean
