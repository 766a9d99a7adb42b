"""Keeps a site's own log of every reply that left it."""

import itertools
import json
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path

from fedssl.flower.records import ROW
from fedssl.flower.wire import Payload

FORMAT_VERSION = 1
_LARGEST_LOG, _OLDER_LOGS = 2**24, 20


def log_sent(path: Path, kind: str, about: Mapping[str, object], reply: Payload) -> None:
    """Logs a reply as a line of JSON: its plain values, and each tensor's name, shape and size.

    It raises if it cannot write, as nothing may leave the site without its line.

    Args:
        path: The log, which is rotated when it grows large.
        kind: The type of the message that is answered.
        about: The run, the round and the name of the query.
        reply: What is sent. Only for a row of `sites.csv` are the tensors' values logged too.
    """
    sent = reply.tensors()
    tensors = [
        {
            "name": name,
            "shape": list(t.shape),
            "type": str(t.dtype).removeprefix("torch."),
            "bytes": t.nbytes,
        }
        | ({"values": t.tolist()} if kind == ROW else {})
        for name, t in sent.items()
    ]
    entry = {
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        **about,
        "message": kind,
        "bytes": sum(t.nbytes for t in sent.values()),
        "facts": reply.facts,
        "tensors": tensors,
        "format_version": FORMAT_VERSION,
    }
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    if path.exists() and path.stat().st_size > _LARGEST_LOG:
        _rotate(path)
    with path.open("a", encoding="utf-8") as file:
        print(json.dumps(entry), file=file)


def _rotate(path: Path) -> None:
    """Renames the log to NAME.1, and each older one to the next number. The oldest is dropped."""
    names = [path, *(Path(f"{path}.{number}") for number in range(1, _OLDER_LOGS + 1))]
    for newer, older in reversed(list(itertools.pairwise(names))):
        if newer.exists():
            newer.replace(older)
