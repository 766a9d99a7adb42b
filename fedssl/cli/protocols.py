"""The kinds of evaluation of a finished encoder. Each gives figures, and words for them."""

import statistics
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch

from fedssl.cli.commands.inputs import labelled_features
from fedssl.data import Assignment, ImageData
from fedssl.errors import UsageError
from fedssl.evaluation import effective_rank, fit_probe, knn_scores, top_k_accuracy
from fedssl.evaluation.fairness import worst_tenth
from fedssl.evaluation.features import Features, labelled_rows
from fedssl.evaluation.finetuning import FineTuning
from fedssl.evaluation.personalised import ClientTask
from fedssl.evaluation.risk import Labelled, probe_error, risk_decomposition
from fedssl.models import Encoder
from fedssl.runtime.intervals import wilson_interval
from fedssl.runtime.seeding import stream

Figures = dict[str, float]

_DRAWS = 5


@dataclass
class Protocol:
    """`labels` is how many training labels it may use, and `l2` the penalty of its probes."""

    name: ClassVar[str]

    data: ImageData
    labels: float | None
    l2: float

    def settings(self) -> dict[str, Any]:
        """All that its figures depend on, beside the run."""
        return {"data": self.data.fingerprint(), "labels": self.labels, "l2": self.l2}

    @property
    def prefix(self) -> str:
        """Of its stored metrics."""
        return ""

    def identity(self) -> object:
        """The same for two that give an encoder the same figures."""
        return self.name, self.settings()

    def of(self, encoder: Encoder) -> Figures:
        raise NotImplementedError

    def of_untrained(self, encoder: Encoder) -> Figures:
        return self.of(encoder)

    def lines(self, figures: Figures, untrained: Figures) -> Iterator[str]:
        raise NotImplementedError


@dataclass
class Probing(Protocol):
    """The frozen encoder under a probe, a kNN and probes with few labels."""

    name = "probe"

    k: int
    shots: tuple[int, ...]
    least_error: float | None
    ranked: int

    def settings(self) -> dict[str, Any]:
        return super().settings() | {
            "k": self.k,
            "shots": [*self.shots],
            "least": self.least_error,
            "ranked": self.ranked,
        }

    def of(self, encoder: Encoder) -> Figures:
        classes, l2 = len(self.data.classes), self.l2
        known = Features(encoder, self.data)
        train = known.labelled("train", labelled_rows(self.data, "train", limit=self.labels))
        test = known.labelled("test", tested := labelled_rows(self.data, "test"))
        ranked = known.of("train", torch.arange(len(self.data.train))[: self.ranked])
        risk = risk_decomposition(train, test, classes, l2, self.least_error or 0.0)
        accuracy = 1 - sum(risk.values())
        low, high = wilson_interval(accuracy, self.data.test.worth(tested))
        figures = {
            "probe/accuracy": accuracy,
            "probe/accuracy_low": low,
            "probe/accuracy_high": high,
            "probe/labels": len(train[1]),
            "knn/accuracy": top_k_accuracy(knn_scores(test[0], *train, classes, self.k), test[1]),
            "rank/effective": effective_rank(ranked),
        }
        for shots in (s for s in self.shots if s <= train[1].bincount().max()):
            few = (_few(train, shots, draw) for draw in range(_DRAWS))
            draws = [1 - probe_error(each, test, classes, l2) for each in few]
            figures[f"shots/{shots}"] = statistics.fmean(draws)
            figures[f"sd/shots_{shots}"] = statistics.stdev(draws)
        return figures | {f"risk/{term}": value for term, value in risk.items()}

    def lines(self, figures: Figures, untrained: Figures) -> Iterator[str]:
        accuracy, low, high = (figures[f"probe/accuracy{end}"] for end in ("", "_low", "_high"))
        scored = len(labelled_rows(self.data, "test"))
        yield f"With {figures['probe/labels']} labels, on {scored} test images"
        yield (
            f"  probe {accuracy:.1%} (95% interval {low:.1%} to {high:.1%}), "
            f"kNN {figures['knn/accuracy']:.1%}"
        )
        yield (
            f"  untrained: probe {untrained['probe/accuracy']:.1%}, "
            f"kNN {untrained['knn/accuracy']:.1%}"
        )
        for shots in (s for s in self.shots if f"shots/{s}" in figures):
            mean, deviation = figures[f"shots/{shots}"], figures[f"sd/shots_{shots}"]
            yield (
                f"  with up to {shots} a class: {mean:.1%} ± {100 * deviation:.1f}; "
                f"untrained {untrained[f'shots/{shots}']:.1%}"
            )
        yield f"The error of {1 - accuracy:.1%} is the sum of:"
        for name in (name for name in figures if name.startswith("risk/")):
            yield f"  {name.removeprefix('risk/').replace('_', ' '):<24}{figures[name]:6.1%}"
        if self.least_error is None:
            yield "Without --supervised, the approximation error counts as usability."


@dataclass
class Tuned(Protocol):
    """The whole encoder, trained on the labels."""

    name = "finetune"

    tuning: FineTuning

    def settings(self) -> dict[str, Any]:
        return super().settings() | _settings_of(self.tuning)

    def of(self, encoder: Encoder) -> Figures:
        data, rows = self.data, labelled_rows(self.data, "train", limit=self.labels)
        train = Features(encoder, data).labelled("train", rows)
        probe = fit_probe(*train, len(data.classes), self.l2)
        model = self.tuning.fit(encoder, probe, data.train.pixels, rows.numpy(), data.train.labels)
        return {
            f"finetune/{name}": top_k_accuracy(*labelled_features(model, data, split))
            for name, split in _scored(data).items()
        }

    def lines(self, figures: Figures, untrained: Figures) -> Iterator[str]:
        yield f"Fine-tuned for {self.tuning.epochs} epochs"
        yield from _side_by_side(figures, untrained)


@dataclass
class FewLabels(Protocol):
    """A probe and perhaps fine-tuning, on a subset that keeps the classes' proportions."""

    name = "labels"

    tuning: FineTuning | None

    @property
    def prefix(self) -> str:
        amount = self.labels or 1
        return f"{100 * amount:g}%/" if amount <= 1 else f"{amount:.0f}/"

    def settings(self) -> dict[str, Any]:
        return super().settings() | _settings_of(self.tuning)

    def of(self, encoder: Encoder) -> Figures:
        train = labelled_features(encoder, self.data, "train", self.labels)
        probe = fit_probe(*train, len(self.data.classes), self.l2)
        figures: Figures = {"probe/labels": len(train[1])}
        for name, split in _scored(self.data).items():
            features, labels = labelled_features(encoder, self.data, split)
            figures[f"probe/{name}"] = top_k_accuracy(probe(features), labels)
        if self.tuning:
            figures |= Tuned(self.data, self.labels, self.l2, self.tuning).of(encoder)
        return figures

    def lines(self, figures: Figures, untrained: Figures) -> Iterator[str]:
        yield f"With {figures['probe/labels']} of the labels"
        for key, words in {"probe/accuracy": "probe", "finetune/accuracy": "fine-tuned"}.items():
            if key in figures:
                yield f"  {words:<24}{figures[key]:6.1%}; untrained {untrained[key]:.1%}"


@dataclass
class Personalised(Protocol):
    """Up to `most` clients, each with its own encoder and a head fitted on its own labels."""

    name = "personalised"

    assignment: Assignment
    encoder_of: Callable[[int], Encoder]
    most: int
    tuning: FineTuning | None

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"clients": self.most} | _settings_of(self.tuning)

    def identity(self) -> object:
        held = [*self.assignment.members, self.assignment.angles]
        return super().identity(), [zlib.crc32(a.tobytes()) for a in held if a is not None]

    def of(self, encoder: Encoder) -> Figures:
        device = next(encoder.parameters()).device
        return self._figures(lambda client: self.encoder_of(client).to(device))

    def of_untrained(self, encoder: Encoder) -> Figures:
        return self._figures(lambda client: encoder)

    def lines(self, figures: Figures, untrained: Figures) -> Iterator[str]:
        yield "Each client's own encoder and head, on test images like its own"
        yield from _side_by_side(figures, untrained)

    def _figures(self, encoder_of: Callable[[int], Encoder]) -> Figures:
        chosen = stream(0, "scored clients").permutation(len(self.assignment.members))[: self.most]
        scores = [
            task.accuracies(encoder_of(client), self.l2, self.tuning)
            for client in chosen.tolist()
            if (task := ClientTask.of(client, self.data, self.assignment))
        ]
        if not scores:
            raise UsageError("--personalised found no client with labels to fit and score: drop it")
        figures = {}
        for kind, accuracies in zip(("", "finetuned_"), np.array(scores).T, strict=False):
            figures[f"personalised/{kind}accuracy"] = float(accuracies.mean())
            figures[f"personalised/{kind}worst_tenth"] = worst_tenth(accuracies)
        return figures


def _scored(data: ImageData) -> dict[str, str]:
    splits = {"accuracy": "test", "val_accuracy": "val"}
    return {name: split for name, split in splits.items() if getattr(data, split).has_labels}


def _settings_of(tuning: FineTuning | None) -> dict[str, Any]:
    if not tuning:
        return {}
    # Fine-tuning takes one view at the size of the images, whatever these two say.
    used = [
        f"{k}={v!r}"
        for k, v in vars(tuning.views).items()
        if k not in ("count", "size", "transform")
    ]
    return {"epochs": tuning.epochs, "lr": tuning.lr, "views": f"Views({', '.join(used)})"}


def _side_by_side(figures: Figures, untrained: Figures) -> Iterator[str]:
    for name, value in figures.items():
        words = name.partition("/")[2].replace("_", " ")
        yield f"  {words:<24}{value:6.1%}; untrained {untrained[name]:.1%}"


def _few(train: Labelled, shots: int, draw: int) -> Labelled:
    features, labels = train
    rng, classes = stream(draw, "shots"), labels.cpu().numpy()
    parts = [rng.permutation(np.flatnonzero(classes == c))[:shots] for c in np.unique(classes)]
    rows = torch.from_numpy(np.concatenate(parts))
    return features[rows], labels[rows]
