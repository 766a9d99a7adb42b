"""Puts a CRC-32 checksum into a safetensors file, which has none of its own.

Save the tensors with `UNSEALED` in their metadata, which reserves a field, and then `seal` the
bytes to fill it. Any other reader of safetensors still opens the file.
"""

import re
import zlib
from mmap import mmap

UNSEALED = {"crc32": "0" * 8}

_FIELD = re.compile(rb'"crc32":"([0-9a-f]{8})"')


def seal(content: bytearray | mmap) -> None:
    """Writes the checksum of a file's bytes into the field that `UNSEALED` reserved, in place."""
    field = _find_field(content)
    assert field is not None, "save it with UNSEALED in its metadata"
    content[field] = _checksum(content, field)


def is_intact(content: bytes | bytearray | mmap) -> bool:
    """Returns whether a file's bytes match its checksum. A file that has none passes."""
    field = _find_field(content)
    return field is None or content[field] == _checksum(content, field)


def _find_field(content: bytes | bytearray | mmap) -> slice | None:
    """Returns where the checksum's eight digits are in the file's header, if it has them."""
    header_length = int.from_bytes(content[:8], "little")
    match = _FIELD.search(content, 8, min(8 + header_length, len(content)))
    return slice(*match.span(1)) if match else None


def _checksum(content: bytes | bytearray | mmap, field: slice) -> bytes:
    """Returns the CRC-32 of all bytes but the field itself, as eight hexadecimal digits."""
    with memoryview(content) as view:
        before_field = zlib.crc32(view[: field.start])
        return b"%08x" % zlib.crc32(view[field.stop :], before_field)
