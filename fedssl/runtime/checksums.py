"""A checksum inside a safetensors file, which has none of its own.

Save with `metadata=UNSEALED | ...`, and then `seal` the bytes. Any other reader still opens them.
"""

import re
import zlib
from mmap import mmap

UNSEALED = {"crc32": "0" * 8}

_FIELD = re.compile(rb'"crc32":"([0-9a-f]{8})"')


def seal(content: bytearray | mmap) -> None:
    field = _field(content)
    assert field is not None, "save it with UNSEALED in its metadata"
    content[field] = _checksum(content, field)


def is_intact(content: bytes | bytearray | mmap) -> bool:
    """A file from before checksums counts as intact."""
    field = _field(content)
    return field is None or content[field] == _checksum(content, field)


def _field(content: bytes | bytearray | mmap) -> slice | None:
    header_end = min(8 + int.from_bytes(content[:8], "little"), len(content))
    found = _FIELD.search(content, 8, header_end)
    return slice(*found.span(1)) if found else None


def _checksum(content: bytes | bytearray | mmap, field: slice) -> bytes:
    with memoryview(content) as view:
        return b"%08x" % zlib.crc32(view[field.stop :], zlib.crc32(view[: field.start]))
