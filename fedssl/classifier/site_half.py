"""The sites' half of the classifier and of `sites.csv`, for those that are in this process."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from fedssl.classifier.fitting import fit_head
from fedssl.classifier.head import Head
from fedssl.classifier.self_training import rows_to_guess
from fedssl.classifier.sums import Answerer, Sums
from fedssl.evaluation.fairness import ClientTest, Score
from fedssl.evaluation.features import Features, labelled_rows
from fedssl.evaluation.risk import Labelled
from fedssl.exchange.query import Question
from fedssl.exchange.steps.secure_sum import LARGEST_GROUP
from fedssl.federation import Client, Federation, Message, Pooled
from fedssl.federation.solo import train_alone
from fedssl.runtime.schedules import Progress

# The two questions for a site's row: with training alone, and without.
ALONE, UNTOUCHED = "alone", "untouched"


@dataclass(frozen=True)
class LabelUse:
    """Which labels fit a head, as the options of `FederatedClassifier` say."""

    limit: int | None = None
    hidden_too: bool = False
    self_training: int = 0
    is_allowed: bool = True


@dataclass
class SiteHalf:
    """Features never leave it. A deployment's server uses only the names of its questions.

    Attributes:
        features: Of the encoder that is evaluated.
        untouched: Those of the encoder that the run began with, if it trains and some are known.
    """

    run: Federation | Pooled
    features: Features
    use: LabelUse
    untouched: Features | None = None
    _answerers: dict[object, Answerer] = field(default_factory=dict)

    def sums(self, name: str) -> Question:
        """Each site rounds its own answer in any masked run that could be deployed."""
        run = self.run
        apart = (
            isinstance(run, Federation)
            and run.secure_threshold
            and len(run.clients) <= LARGEST_GROUP
        )
        apart = apart and all((owners >= 0).all() for owners in self._owners.values())
        return Question(name, partial(self._sums, name), at_once=not apart)

    def row(self, name: str, at: Progress) -> Question:
        """It is given the run's first weights, and its last head."""
        return Question(name, partial(self._row, at if name == ALONE else None), is_summed=False)

    def answerer(
        self, members: Sequence[int], share: float = 1, is_open: Tensor | None = None
    ) -> Answerer:
        """For these places among the clients. Images that belong to none count too.

        Args:
            share: How much of the labels it uses.
            is_open: For each class, and last for the images to guess at, whether it has them.
        """
        if (
            key := (*members, share, is_open is None or tuple(is_open.tolist()))
        ) not in self._answerers:
            rows = {split: self._rows(split, [*members, -1]) for split in ("train", "val", "test")}
            rows["train"] = own = rows["train"][: math.floor(share * len(rows["train"]) + 0.5)]
            if is_open is not None:
                rows["train"] = own[is_open[self.run.data.train.labels[own]]]
            guessing = members if is_open is None or is_open[-1] else []
            splits = self._splits(self.features, rows, guessing)
            self._answerers[key] = Answerer(splits, len(self.run.data.classes))
        return self._answerers[key]

    def _sums(self, name: str, clients: Sequence[Client], message: Message) -> Sums:
        """The clients are of one group of the census."""
        members = [client.id - self.run.assignment.first for client in clients]
        given = dict(message.extras)
        groups, share = given.pop("groups"), float(given.pop("share"))
        if name != "census":
            is_open = given.pop("is_open")[groups[clients[0].id]]
            return self.answerer(members, share, is_open).answer(name, given)
        own = self.answerer(members, share).counts()["counts"]
        is_own = torch.arange(int(groups.max()) + 1) == groups[clients[0].id]
        return {"counts": is_own[:, None] * own}

    def _row(self, alone: Progress | None, clients: Sequence[Client], message: Message) -> Sums:
        run, (client,) = self.run, clients
        assert isinstance(run, Federation)
        member, trains = client.id - run.assignment.first, run.method.adapter.trains
        own, test = self._rows("train", [member]), ClientTest.of(member, run.data, run.assignment)

        def score(features: Features, head: Head | None) -> Score | None:
            if head is None or not self.use.is_allowed:
                return None
            found, labels = features.labelled("test", torch.from_numpy(test.rows))
            return test.score((head(found.cpu()).argmax(dim=1) == labels.cpu()).numpy())

        def on_its_own(features: Features) -> Score | None:
            splits = self._splits(features, {"train": own}, [member])
            return score(features, own_head(splits, len(run.data.classes), self.use.self_training))

        if trains and not self.untouched:
            self.untouched = Features(run.model_with(message.weights).encoder, run.data)
        scores = {"untouched": on_its_own(self.untouched or self.features)}
        scores["federated"] = score(self.features, Head(**message.extras))
        if not trains:  # a site that is alone then has the untouched encoder
            scores["alone"] = scores["untouched"]
        elif alone and scores["untouched"]:
            model = train_alone(run, client, message.weights, alone)
            scores["alone"] = on_its_own(Features(model.encoder, run.data))
        figures = {"labels": [len(own)], **{kind: score for kind, score in scores.items() if score}}
        return {name: torch.tensor(value, dtype=torch.float64) for name, value in figures.items()}

    def _splits(
        self, features: Features, rows: dict[str, Tensor], members: Sequence[int]
    ) -> dict[str, Labelled]:
        is_guessed = torch.full([len(self.run.data.train)], self.use.is_allowed)
        is_guessed[self._usable["train"]] = False
        held = [self.run.assignment.members[member] for member in members if self.use.self_training]
        parts = (rows_to_guess(own[is_guessed[own]]) for own in map(torch.from_numpy, held))
        guessed = torch.cat([torch.zeros(0, dtype=torch.int64), *parts])
        splits = {split: features.labelled(split, chosen) for split, chosen in rows.items()}
        return splits | {"unlabelled": features.labelled("train", guessed)}

    def _rows(self, split: str, members: Sequence[int]) -> Tensor:
        return self._usable[split][torch.from_numpy(np.isin(self._owners[split], members))]

    @cached_property
    def _usable(self) -> dict[str, Tensor]:
        data, use = self.run.data, self.use
        rows = {split: labelled_rows(data, split) for split in ("val", "test")}
        visible = None if use.hidden_too else self.run.visible_labels
        rows["train"] = labelled_rows(data, "train", visible, use.limit)
        return {split: each if use.is_allowed else each[:0] for split, each in rows.items()}

    @cached_property
    def _owners(self) -> dict[str, np.ndarray]:
        """For each usable row, the place of its client, or -1."""
        assignment, owners = self.run.assignment, {}
        for split, rows in self._usable.items():
            images = getattr(self.run.data, split)
            every = images.sites if assignment.is_natural else None
            if every is None:
                every = np.full(len(images), -1)
                for member, held in enumerate(assignment.members if split == "train" else ()):
                    every[held] = member
            owners[split] = every[rows.numpy()]
        return owners


def own_head(splits: dict[str, Labelled], classes: int, self_training: int = 0) -> Head | None:
    """The head that a site can fit without the others, from its `train` and `unlabelled`."""
    return fit_head(Answerer(splits, classes).answer, 0, self_training)
