"""Keeps the sites' replies to one query on the disk, so that memory does not grow with them."""

import secrets
import tempfile
from collections import UserDict
from typing import Any

from cryptography.hazmat.primitives.ciphers import Cipher
from cryptography.hazmat.primitives.ciphers.algorithms import ChaCha20

from fedssl.flower.records import from_bytes, to_bytes
from fedssl.flower.wire import Payload


class Spool(UserDict[str, Any]):
    """A dictionary of replies by the site's name, whose values are in a temporary file.

    Each is encrypted with a key that is only in memory. Reading one gives a new copy.
    """

    def __init__(self) -> None:
        super().__init__()
        self._file = tempfile.TemporaryFile()  # noqa: SIM115

    def __setitem__(self, site: str, reply: Payload) -> None:
        cipher = Cipher(ChaCha20(secrets.token_bytes(32), bytes(16)), mode=None)
        start, content = self._file.seek(0, 2), cipher.encryptor().update(to_bytes(reply.pack()))
        self.data[site] = start, self._file.write(content), cipher

    def __getitem__(self, site: str) -> Payload:
        start, length, cipher = self.data[site]
        self._file.seek(start)
        return Payload.unpack(from_bytes(cipher.decryptor().update(self._file.read(length))))

    def __del__(self) -> None:
        self._file.close()
