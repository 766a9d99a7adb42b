"""SemiFed (arXiv 2108.09412). This is an approximation, as only its abstract was at hand."""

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
    """The method of `SemiFed`: supervised learning with a consistency term on all images.

    The term is the Kullback-Leibler divergence between the predictions for an image's two views, of
    which the first is held fixed.

    Args:
        consistency: The weight of that divergence. At 0, only labelled images are trained on.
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
    """Semi-supervised federated learning with consistency and pseudo-labels (arXiv 2108.09412).

    Every so many rounds, the server sends the global model and the round's local models to all
    clients. Those models vote on each unlabelled image. Where they agree and are confident, the
    client keeps that label for the rest of the run.

    Args:
        every: Rounds between votes.
        agreement: The share of the models that must name the same class.
        confidence: The least mean probability that they must give it.
        most: The most images that a client labels in one vote; the most confident come first.

    Example:
        >>> import fedssl
        >>> from fedssl.baselines import Consistency, SemiFed
        >>> data = fedssl.ImageData("demo", limit=100, label_fraction=0.5)
        >>> method = Consistency(encoder="tiny_cnn")
        >>> clients = fedssl.IID(clients=4)
        >>> federation = fedssl.Federation(method, data, partition=clients, algorithm=SemiFed())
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
        """Plays an ordinary round, and if a vote is due, sends its models to all clients."""
        is_vote_due = (round.progress.done + 1) % self.every == 0
        if not is_vote_due:
            return super().run_round(round)
        mean, voters = RunningMean(round.weights), nest(0, round.weights)
        updates = list(round.exchange(round.cohort, partial(self.send, round), self.visit))
        for number, update in enumerate(updates, start=1):
            mean.add(update.delta, update.weight)
            local = {name: round.weights[name] + change for name, change in update.delta.items()}
            voters |= nest(number, local)
        voters["voters"] = torch.tensor(len(updates) + 1)
        votes = round.exchange(round.clients, lambda _: Message(extras=voters), self.vote).collect()
        round.log("train/pseudo_labels", sum(int(vote["count"]) for vote in votes.values()))
        return mean.result() if mean.total_weight else {}

    def vote(self, site: Site) -> Update:
        """Runs at a client, stores the labels that the models elect, and reports their number."""
        model, predictions = site.model_as(Consistency), []
        for voter in range(int(site.received.extras["voters"])):
            site.load(unnest(voter, site.received.extras))
            predictions.append(model.probabilities(site.images))
        labels = site.state["labels"] = self.elect(torch.stack(predictions), self.labels(site))
        return Update(site.client, extras={"count": (labels != site.labels).sum()})

    def elect(self, predictions: Tensor, labels: Tensor) -> Tensor:
        """Returns the N labels, with those filled in on which the models agree.

        Args:
            predictions: M x N x C probabilities, from M models for N images.
            labels: N labels, with `UNLABELLED` for the images that have none yet.
        """
        ballots = predictions.argmax(dim=2)
        winners = F.one_hot(ballots, predictions.shape[2]).sum(dim=0).argmax(dim=1)
        confidence = predictions.mean(dim=0).gather(1, winners[:, None])[:, 0]
        votes_needed = math.ceil(self.agreement * len(ballots) - 1e-9)
        is_agreed = (ballots == winners).sum(dim=0) >= votes_needed
        is_elected = is_agreed & (confidence >= self.confidence) & (labels == UNLABELLED)
        rows = is_elected.nonzero()[:, 0]
        rows = rows[confidence[rows].argsort(descending=True, stable=True)[: self.most]]
        return labels.index_copy(0, rows, winners[rows])

    def train(self, site: Site) -> None:
        site.fit(labels=self.labels(site))

    def labels(self, site: Site) -> Tensor:
        """Returns the client's true labels together with those that were elected so far."""
        return site.state.get("labels", site.labels)
