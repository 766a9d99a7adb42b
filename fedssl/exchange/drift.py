"""How far a round's updates lie apart, from their lengths and their mean alone."""

import math

import numpy as np


def drift_metrics(weights: np.ndarray, lengths: np.ndarray, mean_length: float) -> dict[str, float]:
    """`drift/mean`, the weighted root mean square distance of the updates from their mean, and
    `drift/agreement`, their mean pairwise cosine, each pair counting by weights and lengths."""
    shares = weights / weights.sum()
    metrics = {"drift/mean": math.sqrt(max(shares @ lengths**2 - mean_length**2, 0))}
    parts = shares * lengths
    if np.count_nonzero(parts) > 1:
        agreement = (mean_length**2 - parts @ parts) / (parts.sum() ** 2 - parts @ parts)
        metrics["drift/agreement"] = float(np.clip(agreement, -1, 1))
    return metrics
