"""The run folder and its files. All but the checkpoint can be read without torch."""

from fedssl.storage.folder import RunFolder
from fedssl.storage.metrics import MetricsTable
from fedssl.storage.migrations import FORMAT_VERSION
from fedssl.storage.record import RunRecord

__all__ = ["FORMAT_VERSION", "MetricsTable", "RunFolder", "RunRecord"]
