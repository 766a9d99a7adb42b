"""Decides whether a simulation may train a whole cohort as one batch (`--one_batch`).

It may only where that gives a deployment's result, to rounding. `exchange/one_batch.py` does it.
"""

import inspect
from collections.abc import Sequence
from typing import Literal

from lightning.pytorch import LightningModule

from fedssl.data import BatchPlan, Views
from fedssl.exchange.steps.base import UpdateStep
from fedssl.exchange.steps.secure_sum import SecureSum
from fedssl.exchange.steps.sums import WeightedMean
from fedssl.federation.algorithms.average import Average
from fedssl.methods import Method
from fedssl.site.tape import is_pure

OneBatchChoice = bool | Literal["auto"]

_ALGORITHM_HOOKS = (
    *("run_round", "send", "aggregate", "client_methods"),
    *("visit", "download", "train", "upload"),
)
_STEP_HOOKS = [
    name
    for name, _ in inspect.getmembers(LightningModule, inspect.isfunction)
    if name.startswith(("on_", "configure_", "optimizer_", "training_", "backward"))
]


def overrides(instance: object, base: type, *hooks: str) -> bool:
    """Returns whether the instance has replaced any of these methods of its base class."""
    return any(
        getattr(getattr(instance, hook), "__func__", None) is not getattr(base, hook)
        for hook in hooks
    )


def against_one_batch(
    algorithm: Average, method: Method, views: Views, plan: BatchPlan, steps: Sequence[UpdateStep]
) -> str | None:
    """Returns why one step on all the batches would differ from the clients' mean, or None."""
    obstacles = {
        "it needs --local_steps 1": plan.steps != 1,
        "it needs --optimizer sgd, and no --gradient_clip": (
            method.optimizer_name != "sgd" or method.gradient_clip
        ),
        "it needs --algorithm Average": overrides(algorithm, Average, *_ALGORITHM_HOOKS),
        "privacy, compression and faults act on each update": any(
            type(step) not in (WeightedMean, SecureSum) for step in steps
        ),
        "the encoder has BatchNorm or dropout, or layers of your own": not is_pure(method.encoder),
        f"--method {type(method).__name__} has a step of its own": (
            overrides(method, Method, "loss", *_STEP_HOOKS) or len(method.crops) > 1
        ),
        "each client has other --method.user_vectors": method.meets_cohort,
        "the views are a transform's or a subclass's": overrides(views, Views, "__call__"),
    }
    return next((reason for reason, applies in obstacles.items() if applies), None)
