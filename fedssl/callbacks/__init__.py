"""When to measure and what to log. They serve a federation and pooled training alike."""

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
