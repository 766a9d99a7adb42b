"""`fedssl evaluate`."""

import json
import statistics
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from fedssl.callbacks.classifiers import can_classify
from fedssl.cli.commands.base import Command, output
from fedssl.cli.commands.inputs import config_for, labelled_features, placed, say_what_is_scored
from fedssl.errors import UsageError, check_range
from fedssl.evaluation import effective_rank, knn_scores, top_k_accuracy
from fedssl.evaluation.risk import Labelled, probe_error, risk_decomposition
from fedssl.intervals import wilson_interval
from fedssl.models import load_encoder
from fedssl.options.layers import Layer
from fedssl.seeding import stream

_DRAWS = 5


@dataclass
class Evaluate(Command):
    """Probe a finished encoder, on its own data or another set, and split its error in four.

    Args:
        shots: Labels a class for the probes with few labels. Each is the mean of five draws.
        supervised: A Supervised run of the same architecture on all labels. Its training error
            is the approximation term, which is otherwise taken as 0.
        out: A JSON file for the figures.
    """

    shares = ("data.", "probe.labels", "probe.l2", "knn.", "accelerator")

    shots: tuple[int, ...] = (1, 10, 100)
    supervised: str | None = None
    out: str | None = None

    def run(self, paths: list[str], layers: list[Layer]) -> None:
        for shots in self.shots:
            check_range("shots", shots, at_least=1)
        encoder = load_encoder(paths[0])
        reference = load_encoder(self.supervised) if self.supervised else None
        config = config_for(paths[0], encoder, layers, ("data.", "probe.", "knn."))
        probe, k, data = config.make("probe"), config.make("knn").k, config.make("data")
        if not can_classify(data) or not data.test.has_labels:
            raise UsageError(
                f"--data.source {config['data.source']} needs labelled training and test images "
                "of two classes or more: give one that has them"
            )
        say_what_is_scored(paths[0], config, data)
        classes, l2 = len(data.classes), probe.l2
        train = labelled_features(placed(encoder, config), data.train, probe.labels)
        test = labelled_features(encoder, data.test)
        least_error = 0.0
        if reference:
            fitted = labelled_features(placed(reference, config), data.train, probe.labels)
            least_error = probe_error(fitted, fitted, classes, l2)
        risk = risk_decomposition(train, test, classes, l2, least_error)
        accuracy = 1 - sum(risk.values())
        low, high = wilson_interval(accuracy, len(test[1]))
        knn = top_k_accuracy(knn_scores(test[0], *train, classes, k), test[1])
        figures = {"probe/accuracy": accuracy, "probe/accuracy_low": low}
        figures |= {"probe/accuracy_high": high, "probe/labels": len(train[1]), "knn/accuracy": knn}
        figures |= {"rank/effective": effective_rank(train[0])}
        print(f"With {len(train[1])} labels, on {len(test[1])} test images")
        print(f"  probe {accuracy:.1%} (95% interval {low:.1%} to {high:.1%}), kNN {knn:.1%}")
        for shots in (s for s in self.shots if s <= train[1].bincount().max()):
            draws = [
                1 - probe_error(_few(train, shots, d), test, classes, l2) for d in range(_DRAWS)
            ]
            figures[f"shots/{shots}"] = mean = statistics.fmean(draws)
            print(f"  with up to {shots} a class: {mean:.1%} ± {100 * statistics.stdev(draws):.1f}")
        print(f"The error of {1 - accuracy:.1%} is the sum of:")
        for term, value in risk.items():
            figures[f"risk/{term}"] = value
            print(f"  {term.replace('_', ' '):<24}{value:6.1%}")
        if not reference:
            print("Without --supervised, the approximation error counts as usability.")
        if self.out:
            with output(Path(self.out).expanduser()) as file:
                file.write(json.dumps(figures, indent=2).encode() + b"\n")


def _few(train: Labelled, shots: int, draw: int) -> Labelled:
    features, labels = train
    rng, classes = stream(draw, "shots"), labels.cpu().numpy()
    parts = [rng.permutation(np.flatnonzero(classes == c))[:shots] for c in np.unique(classes)]
    rows = torch.from_numpy(np.concatenate(parts))
    return features[rows], labels[rows]
