"""The replies of one exchange, which wait on the disk so that memory ignores their number."""

import tempfile
from collections.abc import Iterator, MutableMapping
from pathlib import Path

from flwr.app import RecordDict

from fedssl.flower.records import from_bytes, to_bytes
from fedssl.flower.wire import Payload


class Spool(MutableMapping[str, Payload]):
    """By the site's name. Each lookup reads the reply anew."""

    def __init__(self) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="fedssl-replies-")
        self._files: dict[str, Path] = {}
        self._written = 0

    def put(self, site: str, content: RecordDict) -> None:
        self._written += 1
        self._files[site] = Path(self._folder.name, str(self._written))
        self._files[site].write_bytes(to_bytes(content))

    def __setitem__(self, site: str, reply: Payload) -> None:
        self.put(site, reply.pack())

    def __getitem__(self, site: str) -> Payload:
        return Payload.unpack(from_bytes(self._files[site].read_bytes()))

    def __delitem__(self, site: str) -> None:
        self._files.pop(site).unlink()

    def __contains__(self, site: object) -> bool:
        return site in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)

    def __del__(self) -> None:
        self._folder.cleanup()
