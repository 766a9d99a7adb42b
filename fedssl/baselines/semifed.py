"""SemiFed (arXiv 2108.09412). An approximation: only its abstract could be checked."""

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fedssl.data import UNLABELLED, Batch
from fedssl.federation import Average, Message, Round, Site, Update
from fedssl.methods import Supervised
from fedssl.options.limits import Count, NonNegative, Share
from fedssl.site.messages import nest, unnest
from fedssl.site.weights import RunningMean, Weights


class Consistency(Supervised):
    """The label loss, plus the KL from one view's fixed prediction to the other's on all images.

    Args:
        consistency: The weight of that KL. At 0, only labelled images are trained on.
    """

    def __init__(self, consistency: NonNegative[float] = 1.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.consistency, self.labelled_only = consistency, consistency == 0

    def extra_terms(self, features: Tensor, batch: Batch) -> Tensor:
        assert self.label_head is not None
        first, second = self.label_head(features).float().log_softmax(dim=1).chunk(2)
        divergence = F.kl_div(second, first.detach(), reduction="batchmean", log_target=True)
        return super().extra_terms(features, batch) + self.consistency * divergence


class SemiFed(Average):
    """Now and then the round's models go to all clients, which label for good where they agree.

    Args:
        every: Rounds between votes.
        agreement: The share of the models that must name the same class.
        confidence: The least mean probability that they must give it.
        most: The most images that a client labels in one vote; the most confident come first.
    """

    needs_single_updates = True
    site_tasks = ("visit", "vote")
    keeps_state = True
    needs_method = Consistency

    def __init__(
        self,
        every: Count[int] = 50,
        agreement: NonNegative[float] = 1.0,
        confidence: Share[float] = 0.9,
        most: NonNegative[int] = 1000,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.every, self.agreement, self.confidence, self.most = every, agreement, confidence, most

    def run_round(self, round: Round) -> Weights:
        if (round.progress.done + 1) % self.every:
            return super().run_round(round)
        mean, voters = RunningMean(round.weights), nest(0, round.weights)
        updates = list(round.exchange(round.cohort, partial(self.send, round), self.visit))
        for number, update in enumerate(updates, start=1):
            mean.add(update.delta, update.weight)
            voters |= nest(number, {k: round.weights[k] + d for k, d in update.delta.items()})
        voters["voters"] = torch.tensor(len(updates) + 1)
        votes = round.exchange(round.clients, lambda _: Message(extras=voters), self.vote).collect()
        round.log("train/pseudo_labels", sum(int(vote["count"]) for vote in votes.values()))
        return mean.result() if mean.total_weight else {}

    def vote(self, site: Site) -> Update:
        model, predictions = site.model_as(Consistency), []
        for voter in range(int(site.received.extras["voters"])):
            site.load(unnest(voter, site.received.extras))
            predictions.append(model.probabilities(site.images))
        labels = site.state["labels"] = self.elect(torch.stack(predictions), self.labels(site))
        return Update(site.client, extras={"count": (labels != site.labels).sum()})

    def elect(self, predictions: Tensor, labels: Tensor) -> Tensor:
        """`labels` with the gaps filled that voters x images x classes of probabilities settle."""
        ballots = predictions.argmax(dim=2)
        winners = F.one_hot(ballots, predictions.shape[2]).sum(dim=0).argmax(dim=1)
        confidence = predictions.mean(dim=0).gather(1, winners[:, None])[:, 0]
        agreed = (ballots == winners).sum(dim=0) >= math.ceil(self.agreement * len(ballots) - 1e-9)
        rows = (agreed & (confidence >= self.confidence) & (labels == UNLABELLED)).nonzero()[:, 0]
        rows = rows[confidence[rows].argsort(descending=True, stable=True)[: self.most]]
        return labels.index_copy(0, rows, winners[rows])

    def train(self, site: Site) -> None:
        site.fit(labels=self.labels(site))

    def labels(self, site: Site) -> Tensor:
        return site.state.get("labels", site.labels)
