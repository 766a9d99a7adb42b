"""Splits a linear probe's test error into its causes, as in arXiv 2302.03068."""

from torch import Tensor

from fedssl.evaluation.probe import fit_probe, top_k_accuracy

# N x D features, and their N labels.
Labelled = tuple[Tensor, Tensor]


def probe_error(train: Labelled, test: Labelled, classes: int, l2: float) -> float:
    """Returns the share of the test rows that a probe fitted on the training rows gets wrong."""
    return 1 - top_k_accuracy(fit_probe(*train, classes, l2)(test[0]), test[1])


def risk_decomposition(
    train: Labelled, test: Labelled, classes: int, l2: float, supervised_error: float = 0.0
) -> dict[str, float]:
    """Returns four estimates that sum to the probe's test error. Some may be negative.

    - `approximation` is the error that the architecture makes even with labels.
    - `usability` is what a linear probe adds to that, on its own training images.
    - `probe_generalisation` is added on images that the encoder has seen, but the probe has not.
    - `encoder_generalisation` is added on images that neither has seen.

    Args:
        train: The features and labels of images that the encoder trained on, in a random order.
        test: The features and labels of images that the encoder never saw.
        classes: The number of classes.
        l2: The probe's penalty.
        supervised_error: The training error of a supervised model of the same architecture.
    """
    features, labels = train
    probe = fit_probe(features, labels, classes, l2)
    seen_by_both, seen_by_neither = (1 - top_k_accuracy(probe(x), y) for x, y in (train, test))
    held_out = max(min(len(test[1]), len(labels) // 5), 1)
    most, rest = slice(None, -held_out), slice(-held_out, None)
    seen_by_encoder = probe_error(
        (features[most], labels[most]), (features[rest], labels[rest]), classes, l2
    )
    return {
        "approximation": supervised_error,
        "usability": seen_by_both - supervised_error,
        "probe_generalisation": seen_by_encoder - seen_by_both,
        "encoder_generalisation": seen_by_neither - seen_by_encoder,
    }
