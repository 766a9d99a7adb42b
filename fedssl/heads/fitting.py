"""The server's entry point for fitting a head.

Training, `fedssl refit` and the choice among candidate encoders all call `fit`.
"""

import math

import torch

from fedssl.heads.census import Census
from fedssl.heads.familiarity import fit_familiarity_test
from fedssl.heads.fitted import Fitted, Moments
from fedssl.heads.private import fit_privately
from fedssl.heads.sums import Ask, Sums
from fedssl.heads.task import Task
from fedssl.runtime.progress import progress_bar


@torch.no_grad()
def fit(task: Task, ask: Ask, census: Census | None = None, is_whole: bool = True) -> Fitted | None:
    """Returns the task's head, or None if too few labels can be used to fit one.

    Args:
        task: What to fit. It must be bound to its outputs and settings.
        ask: Sends a query to all sites, and returns the sum of their answers.
        census: The run's count of the labels, which this updates. Pass one to use the same labels
            in every round, or to learn afterwards which labels the sites' gates kept back.
        is_whole: Whether to also score the head on the validation and test images, and to fit the
            test for out-of-distribution images. Comparing heads by their `loss` needs neither.
    """
    with progress_bar("Fitting the head", None, "exchanges") as bar:

        def ask_with_progress(name: str, args: Sums) -> Sums:
            bar.update()
            return ask(name, args)

        return _fit(task, ask_with_progress, census or Census(), is_whole)


def _fit(task: Task, ask: Ask, census: Census, is_whole: bool) -> Fitted | None:
    if task.settings.epsilon:
        return fit_privately(ask, task.settings, has_findings=bool(task.outputs.targets))

    ask = census.take(task, ask)
    fitted = task.fit(ask) if census.has_enough_labels else None
    if not fitted:
        return None
    if census.sizes["train/groups"] < 2:  # leaving out the only group would leave nothing
        fitted.loss, fitted.left_out_args, fitted.tallies = math.nan, {}, {}

    moments, fitted.moments = fitted.moments, None
    if not is_whole:
        return fitted
    if task.reads == "pooled":
        if not moments:
            sums = ask("moments", {})
            moments = Moments(sums["mass"], sums["total"], sums["gram"], {})
        fitted.extras |= fit_familiarity_test(moments, ask)
    fitted.tallies |= ask("held_out_tallies", fitted.decision_tensors)
    return fitted
