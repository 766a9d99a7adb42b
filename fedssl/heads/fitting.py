"""The server's way to a head, which training, refitting and the choice of an encoder all take."""

import math

import torch

from fedssl.heads.census import Census
from fedssl.heads.familiarity import familiarity
from fedssl.heads.fitted import Fitted, Moments
from fedssl.heads.private import fit_privately
from fedssl.heads.sums import Ask, Sums
from fedssl.heads.task import Task
from fedssl.runtime.progress import progress_bar


@torch.no_grad()
def fit(task: Task, ask: Ask, census: Census | None = None, is_whole: bool = True) -> Fitted | None:
    """Returns the task's head, or None if the labels that may be used make none.

    Args:
        ask: Puts a question to all sites.
        census: That of the run, which then tells what is waiting at the gates.
        is_whole: Whether it also gets its held-out scores, and the test for unfamiliar images.
    """
    with progress_bar("Fitting the head", None, "exchanges") as bar:

        def counted(question: str, given: Sums) -> Sums:
            bar.update()
            return ask(question, given)

        return _fit(task, counted, census or Census(), is_whole)


def _fit(task: Task, ask: Ask, census: Census, is_whole: bool) -> Fitted | None:
    if task.settings.epsilon:
        return fit_privately(ask, task.settings, bool(task.outputs.targets))
    ask = census.take(task, ask)
    if not census.is_enough or not (fitted := task.fit(ask)):
        return None
    if census.sizes["train/groups"] < 2:  # there is nothing to leave a group out of
        fitted.loss, fitted.left_out_args, fitted.tallies = math.nan, {}, {}
    moments, fitted.moments = fitted.moments, None
    if is_whole and task.reads == "pooled":
        if not moments:
            sums = ask("moments", {})
            moments = Moments(sums["mass"], sums["total"], sums["gram"], {})
        fitted.extras |= familiarity(moments, ask)
    if is_whole:
        fitted.tallies |= ask("held_out_tallies", fitted.decision_tensors)
    return fitted
