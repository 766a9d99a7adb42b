"""Clients that send something else than what they trained."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch

from fedssl.errors import UsageError
from fedssl.exchange.steps.base import UpdateStep
from fedssl.runtime.devices import to_device
from fedssl.runtime.seeding import stream
from fedssl.site.messages import Update
from fedssl.site.site import Site
from fedssl.site.weights import Weights, norm

Fault = Literal["scaled", "noisy", "nonfinite"]


@dataclass
class Faults(UpdateStep):
    """Spoils the change that some clients make to these tensors, before any other step sees it.

    Attributes:
        clients: The ids of the faulty ones, which are the same in every round.
        scale: The factor on a scaled update; or the noise's length, in lengths of the update.
    """

    names: Collection[str]
    clients: frozenset[int]
    fault: Fault
    scale: float
    seed: int

    @classmethod
    def among(
        cls, count: int, share: float, fault: Fault, scale: float, names: Collection[str], seed: int
    ) -> "list[Faults]":
        """The step for this share of `count` clients, if the share is not 0."""
        chosen = stream(seed, "faulty").permutation(count)[: math.floor(share * count + 0.5)]
        if share and not len(chosen):
            raise UsageError(f"--faulty {share} of {count} clients is none of them: raise it")
        return [cls(names, frozenset(chosen.tolist()), fault, scale, seed)] if share else []

    def at_client(self, update: Update, site: Site) -> Update:
        delta = {name: change for name, change in update.delta.items() if name in self.names}
        if site.client.id not in self.clients or not delta:
            return update
        if self.fault == "noisy":
            rng = stream(self.seed, "fault", site.progress.done, site.client.id)
            delta = _with_noise(delta, self.scale, rng)
        else:
            factor = self.scale if self.fault == "scaled" else torch.nan
            delta = {name: factor * change for name, change in delta.items()}
        return replace(update, delta=update.delta | delta)


def _with_noise(delta: Weights, lengths: float, rng: np.random.Generator) -> Weights:
    noise = {
        name: to_device(rng.standard_normal(change.shape, dtype=np.float32), change.device)
        for name, change in delta.items()
    }
    factor = lengths * norm(delta) / norm(noise)
    return {name: change + factor * noise[name] for name, change in delta.items()}
