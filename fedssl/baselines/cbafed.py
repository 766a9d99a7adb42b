"""CBAFed, a semi-supervised baseline (Li, Li and Wang, CVPR 2023), after the authors' code."""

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

# Every so many fits or rounds, the weights are blended with a snapshot from the last such time.
_BLEND_PERIOD = 5
# The snapshot's share in that blend, at a client and at the server.
_CLIENT_SNAPSHOT_SHARE, _SERVER_SNAPSHOT_SHARE = 0.8, 0.5


class CBAFed(Average):
    """Class-balanced adaptive pseudo-labelling (Li, Li and Wang, CVPR 2023).

    At first only the clients that have labels train. Then the others label their images with the
    global model's confident predictions. Each class has its own threshold of confidence, which
    rises with the class's share of all labels in use, so that common classes do not take over.
    Every fifth local fit and every fifth round, the weights are blended with older ones.

    Args:
        warmup: The share of the rounds in which only clients with labels train.
        labelled_fits: How many fits a client with all its labels makes in each later visit.
        threshold: The base of each class's threshold. The class's scaled share of the labels is
            added to it, and the standard deviation of those shares is subtracted.
        max_threshold: The highest threshold.
        tail: A class whose scaled share is below this is rare, and is taken as a pseudo-label even
            where it is only the second most likely.

    Example:
        >>> import fedssl
        >>> from fedssl.baselines import CBAFed
        >>> data = fedssl.ImageData("demo", limit=100, label_fraction=0.5)
        >>> method = fedssl.Supervised(encoder="tiny_cnn")
        >>> clients = fedssl.IID(clients=4)
        >>> federation = fedssl.Federation(
        ...     method, data, partition=clients, algorithm=CBAFed(), server=fedssl.FedAvg()
        ... )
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
        """Counts every client's labels once, and during the warm-up asks only those with labels."""
        shape = len(round.clients), round.method.spec.classes
        counts = round.state.setdefault("counts", torch.zeros(shape, device=round.public.device))
        if not counts.any():
            for update in round.exchange(round.clients, lambda _: Message(), self.census):
                counts[update.client] = update.extras["counts"]
        if round.progress.done < self.warmup * round.progress.total:
            with_labels = counts.any(dim=1).nonzero()[:, 0].tolist()
            drawn = round.rng.permutation(with_labels)[: len(round.cohort)]
            cohort = [round.clients[client_index] for client_index in sorted(drawn)]
            return round.exchange(cohort, lambda _: Message(round.weights), self.warm_up).mean()
        return super().run_round(round)

    def census(self, site: Site) -> Update:
        """Runs at a client, and reports how many labels of each class it has."""
        return Update(site.client, extras={"counts": _class_counts(site, site.labels)})

    def warm_up(self, site: Site) -> Update:
        """Runs at a client during the warm-up, and trains on its true labels alone."""
        site.fit()
        return self.update_with_counts(site, site.labels)

    def send(self, round: Round, client: Client) -> Message:
        return Message(round.weights, self.thresholds(round.state["counts"].sum(dim=0)))

    def thresholds(self, counts: Tensor) -> Weights:
        """Returns each class's threshold and whether it is rare, from C counts of labels in use."""
        # Scaled so that equal classes have a tenth each, as the ten of CIFAR-10 do.
        shares = counts / counts.sum().clamp(min=1) * len(counts) / 10
        thresholds = (shares + self.threshold - shares.std()).clamp(max=self.max_threshold)
        return {"thresholds": thresholds, "is_tail": shares < self.tail}

    def visit(self, site: Site) -> Update:
        """Trains once with pseudo-labels if the client lacks some labels, and else many times."""
        labels = site.labels
        if (labels == UNLABELLED).any():
            probabilities = site.model_as(Supervised).probabilities(site.images)
            guessed_labels = pseudo_labels(probabilities, **site.received.extras)
            labels = labels.where(labels != UNLABELLED, guessed_labels)
            site.fit(labels=labels)
            return self.update_with_counts(site, labels)
        site.fit()
        snapshot = copy.deepcopy(site.weights)
        for fit in range(1, self.labelled_fits):
            site.fit()
            if fit % _BLEND_PERIOD == 0:
                snapshot = _blend(snapshot, site.weights, _CLIENT_SNAPSHOT_SHARE)
                site.load(snapshot)
        return self.update_with_counts(site, labels)

    def update_with_counts(self, site: Site, labels: Tensor) -> Update:
        """Returns the client's update, weighted by the labels that it used, and their counts."""
        counts = _class_counts(site, labels)
        weight = float(counts.sum() if self.weighting == "images" else counts.any())
        return Update(site.client, site.change(), weight, {"counts": counts})

    def aggregate(self, round: Round, uploads: Uploads) -> Weights:
        """Returns the mean update, or every fifth round the change to a blend with the snapshot."""
        mean, state = uploads.mean(), round.state
        for client, extras in uploads.extras.items():
            state["counts"][client] = extras["counts"]
        round.log("train/labels_in_use", state["counts"].sum())
        snapshot = unnest("snapshot", state)
        is_blend_due = round.progress.done % _BLEND_PERIOD == 0
        if not mean or (snapshot and not is_blend_due):
            return mean
        averaged = {name: round.weights[name] + change for name, change in mean.items()}
        if not snapshot:
            state |= nest("snapshot", averaged)
            return mean
        state |= nest("snapshot", _blend(snapshot, averaged, _SERVER_SNAPSHOT_SHARE))
        return difference(unnest("snapshot", state), round.weights)


def pseudo_labels(probabilities: Tensor, thresholds: Tensor, is_tail: Tensor) -> Tensor:
    """Returns N pseudo-labels from N x C probabilities, and C thresholds and flags of rarity.

    An image gets its most likely class if that passes its threshold, or else its second most likely
    class if that is rare. Otherwise it stays `UNLABELLED`.
    """
    confidences, classes = probabilities.topk(2, dim=1)
    top, runner_up = classes.unbind(dim=1)
    fallback = runner_up.where(is_tail[runner_up], UNLABELLED)
    return top.where(confidences[:, 0] > thresholds[top], fallback)


def _class_counts(site: Site, labels: Tensor) -> Tensor:
    return labels[labels != UNLABELLED].bincount(minlength=site.model.spec.classes).float()


def _blend(old: Weights, new: Weights, old_share: float) -> Weights:
    """Returns a weighted mean of two sets of weights. Integer counters take their new values."""
    return {
        name: tensor.lerp(old[name], old_share) if tensor.is_floating_point() else tensor.clone()
        for name, tensor in new.items()
    }
