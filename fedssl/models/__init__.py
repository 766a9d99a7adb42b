"""Encoders and heads."""

from fedssl.models.encoders import (
    ARCHITECTURES,
    Encoder,
    EncoderNorm,
    check_architecture,
    fitting_size,
)
from fedssl.models.export import load_encoder, save_encoder
from fedssl.models.heads import (
    CohortVerification,
    HeadNorm,
    MomentVerification,
    UserVerification,
    mlp,
)
from fedssl.models.temperature import Temperature, TemperatureSchedule

__all__ = [
    "ARCHITECTURES",
    "CohortVerification",
    "Encoder",
    "EncoderNorm",
    "HeadNorm",
    "MomentVerification",
    "Temperature",
    "TemperatureSchedule",
    "UserVerification",
    "check_architecture",
    "fitting_size",
    "load_encoder",
    "mlp",
    "save_encoder",
]
