"""Computes an encoder's features and measures their quality, without a Trainer or any logging.

`fedssl.callbacks` runs these measures during training, and `fedssl evaluate` afterwards.
"""

from fedssl.evaluation.features import embed
from fedssl.evaluation.geometry import effective_rank
from fedssl.evaluation.knn import knn_scores
from fedssl.evaluation.probe import fit_probe, top_k_accuracy

__all__ = ["effective_rank", "embed", "fit_probe", "knn_scores", "top_k_accuracy"]
