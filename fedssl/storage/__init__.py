"""The run folder and its files.

`RunFolder` knows where each file is, and `RunRecord` reads a finished or paused run. Every file has
a format version, and `migrations` brings older ones up to date. All but the checkpoint can be read
without torch, which keeps `fedssl compare` and `fedssl report` quick.
"""

from fedssl.storage.folder import RunFolder
from fedssl.storage.metrics import MetricsTable
from fedssl.storage.migrations import FORMAT_VERSION
from fedssl.storage.record import RunRecord

__all__ = ["FORMAT_VERSION", "MetricsTable", "RunFolder", "RunRecord"]
