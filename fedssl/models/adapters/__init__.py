"""Adapters, which choose the part of a pretrained encoder that trains."""

from fedssl.models.adapters.base import Adapter, Frozen, Full, LastBlocks
from fedssl.models.adapters.lora import LoRA

__all__ = ["Adapter", "Frozen", "Full", "LastBlocks", "LoRA"]
