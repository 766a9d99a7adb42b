"""The kinds of evaluation in `fedssl evaluate`. Each scores an encoder, and puts that in words.

The figures are the resulting numbers, by the names of their metrics. A probe is a logistic
regression on the frozen encoder's features.
"""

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

_DRAWS = 5  # of the labels, for each probe with few of them


@dataclass
class Protocol:
    """One kind of evaluation. Subclasses override `score` and `describe`.

    Attributes:
        name: The name under which its evaluation is stored.
        data: The labelled images.
        labels: How many training labels it may use, as a count or a share; None for all.
        l2: The penalty on the weights of its probes.
    """

    name: ClassVar[str]

    data: ImageData
    labels: float | None
    l2: float

    def settings(self) -> dict[str, Any]:
        """Returns all that its figures depend on, apart from the encoder."""
        return {"data": self.data.fingerprint(), "labels": self.labels, "l2": self.l2}

    @property
    def prefix(self) -> str:
        """What stands before the names of its metrics, such as "10%/"."""
        return ""

    def identity(self) -> object:
        """Returns a value that is equal for two protocols if they score any encoder alike."""
        return self.name, self.settings()

    def score(self, encoder: Encoder) -> Figures:
        """Returns the run's figures by metric."""
        raise NotImplementedError

    def score_untrained(self, encoder: Encoder) -> Figures:
        """Returns the figures for an encoder with random weights."""
        return self.score(encoder)

    def describe(self, figures: Figures, untrained: Figures) -> Iterator[str]:
        """Yields the lines to print, given the run's figures and the untrained encoder's."""
        raise NotImplementedError


@dataclass
class Probing(Protocol):
    """Scores the frozen encoder by a linear probe, a kNN, probes with few labels, and its rank.

    Attributes:
        k: The number of the kNN's neighbours.
        shots: The number of labels per class, for each few-shot probe.
        least_error: The training error of a supervised encoder, if one was given. It is the
            approximation term, when the probe's error is split into its causes.
        ranked: How many training images the effective rank is taken over.
    """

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

    def score(self, encoder: Encoder) -> Figures:
        classes, l2 = len(self.data.classes), self.l2
        features = Features(encoder, self.data)
        train = features.labelled("train", labelled_rows(self.data, "train", limit=self.labels))
        test = features.labelled("test", tested := labelled_rows(self.data, "test"))
        ranked = features.of("train", torch.arange(len(self.data.train))[: self.ranked])
        risk = risk_decomposition(train, test, classes, l2, self.least_error or 0.0)
        accuracy = 1 - sum(risk.values())
        low, high = wilson_interval(accuracy, self.data.test.effective_sample_size(tested))
        figures = {
            "probe/accuracy": accuracy,
            "probe/accuracy_low": low,
            "probe/accuracy_high": high,
            "probe/labels": len(train[1]),
            "knn/accuracy": top_k_accuracy(knn_scores(test[0], *train, classes, self.k), test[1]),
            "rank/effective": effective_rank(ranked),
        }
        for shots in (s for s in self.shots if s <= train[1].bincount().max()):
            few = (_draw_shots(train, shots, draw) for draw in range(_DRAWS))
            draws = [1 - probe_error(each, test, classes, l2) for each in few]
            figures[f"shots/{shots}"] = statistics.fmean(draws)
            figures[f"sd/shots_{shots}"] = statistics.stdev(draws)
        return figures | {f"risk/{term}": value for term, value in risk.items()}

    def describe(self, figures: Figures, untrained: Figures) -> Iterator[str]:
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
    """Scores the encoder after training all of it on the labels, with a probe as its first head."""

    name = "finetune"

    tuning: FineTuning

    def settings(self) -> dict[str, Any]:
        return super().settings() | _settings_of(self.tuning)

    def score(self, encoder: Encoder) -> Figures:
        data, rows = self.data, labelled_rows(self.data, "train", limit=self.labels)
        train = Features(encoder, data).labelled("train", rows)
        probe = fit_probe(*train, len(data.classes), self.l2)
        model = self.tuning.fit(encoder, probe, data.train.pixels, rows.numpy(), data.train.labels)
        return {
            f"finetune/{name}": top_k_accuracy(*labelled_features(model, data, split))
            for name, split in _scored_splits(data).items()
        }

    def describe(self, figures: Figures, untrained: Figures) -> Iterator[str]:
        yield f"Fine-tuned for {self.tuning.epochs} epochs"
        yield from _side_by_side(figures, untrained)


@dataclass
class FewLabels(Protocol):
    """Scores a probe, and perhaps fine-tuning, on a stratified subset of the labels."""

    name = "labels"

    tuning: FineTuning | None

    @property
    def prefix(self) -> str:
        amount = self.labels or 1
        return f"{100 * amount:g}%/" if amount <= 1 else f"{amount:.0f}/"

    def settings(self) -> dict[str, Any]:
        return super().settings() | _settings_of(self.tuning)

    def score(self, encoder: Encoder) -> Figures:
        train = labelled_features(encoder, self.data, "train", self.labels)
        probe = fit_probe(*train, len(self.data.classes), self.l2)
        figures: Figures = {"probe/labels": len(train[1])}
        for name, split in _scored_splits(self.data).items():
            features, labels = labelled_features(encoder, self.data, split)
            figures[f"probe/{name}"] = top_k_accuracy(probe(features), labels)
        if self.tuning:
            figures |= Tuned(self.data, self.labels, self.l2, self.tuning).score(encoder)
        return figures

    def describe(self, figures: Figures, untrained: Figures) -> Iterator[str]:
        yield f"With {figures['probe/labels']} of the labels"
        for key, words in {"probe/accuracy": "probe", "finetune/accuracy": "fine-tuned"}.items():
            if key in figures:
                yield f"  {words:<24}{figures[key]:6.1%}; untrained {untrained[key]:.1%}"


@dataclass
class Personalised(Protocol):
    """Scores each client's own encoder, with a head that is fitted on that client's labels.

    Attributes:
        assignment: Which client holds which images.
        encoder_of: Returns the encoder of the client with an index.
        max_clients: How many clients are scored at most.
        tuning: How to fine-tune each client's encoder too, if at all.
    """

    name = "personalised"

    assignment: Assignment
    encoder_of: Callable[[int], Encoder]
    max_clients: int
    tuning: FineTuning | None

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"clients": self.max_clients} | _settings_of(self.tuning)

    def identity(self) -> object:
        held = [*self.assignment.members, self.assignment.angles]
        return super().identity(), [zlib.crc32(a.tobytes()) for a in held if a is not None]

    def score(self, encoder: Encoder) -> Figures:
        device = next(encoder.parameters()).device
        return self._figures(lambda client_index: self.encoder_of(client_index).to(device))

    def score_untrained(self, encoder: Encoder) -> Figures:
        return self._figures(lambda client_index: encoder)

    def describe(self, figures: Figures, untrained: Figures) -> Iterator[str]:
        yield "Each client's own encoder and head, on test images like its own"
        yield from _side_by_side(figures, untrained)

    def _figures(self, encoder_of: Callable[[int], Encoder]) -> Figures:
        """Returns the clients' mean accuracy and that of the worst tenth, also after any tuning."""
        chosen = stream(0, "scored clients").permutation(len(self.assignment.members))[
            : self.max_clients
        ]
        scores = [
            task.accuracies(encoder_of(client_index), self.l2, self.tuning)
            for client_index in chosen.tolist()
            if (task := ClientTask.of(client_index, self.data, self.assignment))
        ]
        if not scores:
            raise UsageError("--personalised found no client with labels to fit and score: drop it")
        figures = {}
        for kind, accuracies in zip(("", "finetuned_"), np.array(scores).T, strict=False):
            figures[f"personalised/{kind}accuracy"] = float(accuracies.mean())
            figures[f"personalised/{kind}worst_tenth"] = worst_tenth(accuracies)
        return figures


def _scored_splits(data: ImageData) -> dict[str, str]:
    """Returns each held-out split that has labels, under the name of its metric."""
    splits = {"accuracy": "test", "val_accuracy": "val"}
    return {name: split for name, split in splits.items() if getattr(data, split).has_labels}


def _settings_of(tuning: FineTuning | None) -> dict[str, Any]:
    """Returns what the figures of fine-tuning depend on."""
    if not tuning:
        return {}
    # Fine-tuning takes one view at the size of the images, whatever the other fields say.
    used = [
        f"{k}={v!r}"
        for k, v in vars(tuning.views).items()
        if k not in ("count", "size", "transform")
    ]
    return {"epochs": tuning.epochs, "lr": tuning.lr, "views": f"Views({', '.join(used)})"}


def _side_by_side(figures: Figures, untrained: Figures) -> Iterator[str]:
    """Yields a line for each metric, with the trained and the untrained encoder's value."""
    for name, value in figures.items():
        words = name.partition("/")[2].replace("_", " ")
        yield f"  {words:<24}{value:6.1%}; untrained {untrained[name]:.1%}"


def _draw_shots(train: Labelled, shots: int, draw: int) -> Labelled:
    """Returns up to `shots` random features and labels of each class, with `draw` as the seed."""
    features, labels = train
    rng, classes = stream(draw, "shots"), labels.cpu().numpy()
    parts = [rng.permutation(np.flatnonzero(classes == c))[:shots] for c in np.unique(classes)]
    rows = torch.from_numpy(np.concatenate(parts))
    return features[rows], labels[rows]
