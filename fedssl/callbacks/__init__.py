"""Holds the Lightning callbacks that evaluate a run between rounds, and that write its files.

A measure is a callback that computes metrics from a `Snapshot` of the model. Those that are
exported here can be given to `fedssl.Run(measures=...)` or to any `Trainer`, and most serve a
federation and pooled training alike. To write your own, subclass `Measure`.

The other modules hold callbacks that `fedssl.Run` adds by itself, to guard, record and save a run.
"""

from fedssl.callbacks.classifiers import KNN, HeadAccuracy, LinearProbe
from fedssl.callbacks.diagnostics import (
    EffectiveRank,
    Geometry,
    MutualInformation,
    Spectrum,
    TargetProgress,
)
from fedssl.callbacks.federated_classifier import FederatedClassifier
from fedssl.callbacks.halving import Halving
from fedssl.callbacks.measure import Measure
from fedssl.callbacks.snapshot import Snapshot
from fedssl.callbacks.temperature import TemperatureDynamics

__all__ = [
    "KNN",
    "EffectiveRank",
    "FederatedClassifier",
    "Geometry",
    "Halving",
    "HeadAccuracy",
    "LinearProbe",
    "Measure",
    "MutualInformation",
    "Snapshot",
    "Spectrum",
    "TargetProgress",
    "TemperatureDynamics",
]
