"""Where a probe's test error comes from (arXiv 2302.03068)."""

from torch import Tensor

from fedssl.evaluation.probe import fit_probe, top_k_accuracy

Labelled = tuple[Tensor, Tensor]


def probe_error(train: Labelled, test: Labelled, classes: int, l2: float) -> float:
    return 1 - top_k_accuracy(fit_probe(*train, classes, l2)(test[0]), test[1])


def risk_decomposition(
    train: Labelled, test: Labelled, classes: int, l2: float, supervised_error: float = 0.0
) -> dict[str, float]:
    """Four terms that sum to the test error. They are estimates, and may be negative.

    Args:
        train: Features and labels, in a random order, of images that the encoder trained on.
        test: Those of images that it never saw.
        classes: The number of classes.
        l2: The probe's penalty.
        supervised_error: The training error of a supervised model of the same architecture.
    """
    features, labels = train
    held = max(min(len(test[1]), len(labels) // 5), 1)
    probe = fit_probe(features, labels, classes, l2)
    seen_by_both, seen_by_neither = (1 - top_k_accuracy(probe(x), y) for x, y in (train, test))
    seen_by_encoder = probe_error(
        (features[:-held], labels[:-held]), (features[-held:], labels[-held:]), classes, l2
    )
    return {
        "approximation": supervised_error,
        "usability": seen_by_both - supervised_error,
        "probe_generalisation": seen_by_encoder - seen_by_both,
        "encoder_generalisation": seen_by_neither - seen_by_encoder,
    }
