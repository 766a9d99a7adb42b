"""Averages metrics without waiting for the device, and hands them to Lightning."""

from collections.abc import Mapping

import torch
from lightning.pytorch import Trainer
from torch import Tensor

Scalar = Tensor | float


class Tally:
    """Keeps a running weighted mean of each named value, on the device that the value is on.

    It stands in for Lightning's `self.log`, which takes too much host time to call in every step.
    """

    def __init__(self) -> None:
        self.sums: dict[str, Scalar] = {}
        self.weights: dict[str, float] = {}

    def add(self, values: Mapping[str, Scalar], weight: float) -> None:
        for name, value in values.items():
            self.sums[name] = self.sums.get(name, 0.0) + value * weight
            self.weights[name] = self.weights.get(name, 0.0) + weight

    def means(self) -> dict[str, Scalar]:
        return {name: total / self.weights[name] for name, total in self.sums.items()}


def publish(trainer: Trainer, round: int, metrics: Mapping[str, Scalar]) -> None:
    """Gives a round's metrics to the Trainer's loggers, and to callbacks that monitor them.

    Unlike Lightning's `self.log`, it also works for round 0, before training has begun.
    """
    values = {name: float(value) for name, value in metrics.items()} | {"round": round}
    trainer.callback_metrics.update({name: torch.tensor(float(v)) for name, v in values.items()})
    for logger in trainer.loggers:
        logger.log_metrics(values, step=trainer.global_step)
