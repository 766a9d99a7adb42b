"""The networks: encoders, the heads on top of them, and the files that hold both."""

from fedssl.models.encoders import Encoder
from fedssl.models.export import load_encoder, save_encoder
from fedssl.models.heads import mlp

__all__ = ["Encoder", "load_encoder", "mlp", "save_encoder"]
