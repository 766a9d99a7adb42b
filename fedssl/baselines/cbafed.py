"""CBAFed (Li, Li and Wang, CVPR 2023), after the authors' code."""

import copy
from typing import Any

import torch
from torch import Tensor

from fedssl.data import UNLABELLED
from fedssl.federation import Average, Client, Message, Round, Site, Update, Uploads, Weights
from fedssl.methods import Supervised
from fedssl.options.limits import Count, NonNegative, Share
from fedssl.site.messages import nest, unnest
from fedssl.site.weights import difference

_PERIOD = 5
_CLIENT_KEEPS, _SERVER_KEEPS = 0.8, 0.5


class CBAFed(Average):
    """Clients without labels make their own, with a threshold for each class that rises with its
    share of all labels in use. Weights are blended with older ones every fifth fit and round.

    Args:
        warmup: The share of the rounds in which only clients with labels train.
        labelled_fits: How many fits a client with all its labels makes in each later visit.
        threshold: Added to a class's scaled share, less the shares' spread, to give its threshold.
        max_threshold: The highest threshold.
        tail: A class whose scaled share is below this is taken even as the runner-up.
    """

    needs_single_updates = True
    site_tasks = ("visit", "census", "warm_up")
    needs_method = Supervised
    needs_plain_server = True

    def __init__(
        self,
        warmup: Share[float] = 0.5,
        labelled_fits: Count[int] = 11,
        threshold: NonNegative[float] = 0.84,
        max_threshold: NonNegative[float] = 0.95,
        tail: NonNegative[float] = 0.03,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.warmup, self.labelled_fits, self.tail = warmup, labelled_fits, tail
        self.threshold, self.max_threshold = threshold, max_threshold
        self.needs_horizon = warmup > 0

    def run_round(self, round: Round) -> Weights:
        shape = len(round.clients), round.method.spec.classes
        counts = round.state.setdefault("counts", torch.zeros(shape, device=round.public.device))
        if not counts.any():
            for update in round.exchange(round.clients, lambda _: Message(), self.census):
                counts[update.client] = update.extras["counts"]
        if round.progress.done < self.warmup * round.progress.total:
            ids = round.rng.permutation(counts.any(dim=1).nonzero()[:, 0].tolist())
            labelled = [round.clients[client] for client in sorted(ids[: len(round.cohort)])]
            return round.exchange(labelled, lambda _: Message(round.weights), self.warm_up).mean()
        return super().run_round(round)

    def census(self, site: Site) -> Update:
        return Update(site.client, extras={"counts": _count(site, site.labels)})

    def warm_up(self, site: Site) -> Update:
        site.fit()
        return self.report(site, site.labels)

    def send(self, round: Round, client: Client) -> Message:
        return Message(round.weights, self.thresholds(round.state["counts"].sum(dim=0)))

    def thresholds(self, counts: Tensor) -> Weights:
        shares = counts / counts.sum().clamp(min=1) * len(counts) / 10
        thresholds = (shares + self.threshold - shares.std()).clamp(max=self.max_threshold)
        return {"thresholds": thresholds, "is_tail": shares < self.tail}

    def visit(self, site: Site) -> Update:
        labels = site.labels
        if (labels == UNLABELLED).any():
            probabilities = site.model_as(Supervised).probabilities(site.images)
            guesses = pseudo_labels(probabilities, **site.received.extras)
            labels = labels.where(labels != UNLABELLED, guesses)
            site.fit(labels=labels)
            return self.report(site, labels)
        site.fit()
        snapshot = copy.deepcopy(site.weights)
        for fit in range(1, self.labelled_fits):
            site.fit()
            if fit % _PERIOD == 0:
                snapshot = _blend(snapshot, site.weights, _CLIENT_KEEPS)
                site.load(snapshot)
        return self.report(site, labels)

    def report(self, site: Site, labels: Tensor) -> Update:
        counts = _count(site, labels)
        weight = float(counts.sum() if self.weighting == "images" else counts.any())
        return Update(site.client, site.change(), weight, {"counts": counts})

    def aggregate(self, round: Round, uploads: Uploads) -> Weights:
        mean, state = uploads.mean(), round.state
        for client, extras in uploads.extras.items():
            state["counts"][client] = extras["counts"]
        round.log("train/labels_in_use", state["counts"].sum())
        snapshot = unnest("snapshot", state)
        if not mean or (snapshot and round.progress.done % _PERIOD):
            return mean
        new = {name: round.weights[name] + change for name, change in mean.items()}
        state |= nest("snapshot", _blend(snapshot, new, _SERVER_KEEPS) if snapshot else new)
        return difference(unnest("snapshot", state), round.weights) if snapshot else mean


def pseudo_labels(probabilities: Tensor, thresholds: Tensor, is_tail: Tensor) -> Tensor:
    """The top class if it passes its threshold, else the runner-up if that is a tail class."""
    confidences, classes = probabilities.topk(2, dim=1)
    top, runner_up = classes.unbind(dim=1)
    fallback = runner_up.where(is_tail[runner_up], UNLABELLED)
    return top.where(confidences[:, 0] > thresholds[top], fallback)


def _count(site: Site, labels: Tensor) -> Tensor:
    return labels[labels != UNLABELLED].bincount(minlength=site.model.spec.classes).float()


def _blend(old: Weights, new: Weights, keeps: float) -> Weights:
    return {
        k: t.lerp(old[k], keeps) if t.is_floating_point() else t.clone() for k, t in new.items()
    }
