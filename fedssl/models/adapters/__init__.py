"""Which part of an encoder trains."""

from fedssl.models.adapters.base import Adapter, Frozen, Full, LastBlocks
from fedssl.models.adapters.lora import LoRA

__all__ = ["Adapter", "Frozen", "Full", "LastBlocks", "LoRA"]
