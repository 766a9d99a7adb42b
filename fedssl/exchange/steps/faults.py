"""Simulates faulty clients, which send something other than what they trained (`--faulty`)."""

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
    """Spoils the updates of some clients, before any other step sees them.

    Attributes:
        names: The tensors whose changes are spoiled.
        clients: The indices of the faulty clients, which are the same in every round.
        fault: Whether the update is multiplied, gets Gaussian noise, or becomes NaN.
        scale: The factor on a scaled update, or the noise's norm as a multiple of the update's.
        seed: Fixes the noise.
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
        """Returns a list with the step that makes this share of `count` clients faulty.

        The list is empty if the share is 0.
        """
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


def _with_noise(delta: Weights, relative_norm: float, rng: np.random.Generator) -> Weights:
    """Returns the delta plus Gaussian noise whose norm is `relative_norm` times its own."""
    noise = {
        name: to_device(rng.standard_normal(change.shape, dtype=np.float32), change.device)
        for name, change in delta.items()
    }
    factor = relative_norm * norm(delta) / norm(noise)
    return {name: change + factor * noise[name] for name, change in delta.items()}
