"""The run folder and its files."""

from fedssl.storage.checkpoints import AtomicCheckpointIO
from fedssl.storage.folder import FORMAT_VERSION, RunFolder
from fedssl.storage.metrics import MetricsTable
from fedssl.storage.record import RunRecord

__all__ = ["FORMAT_VERSION", "AtomicCheckpointIO", "MetricsTable", "RunFolder", "RunRecord"]
