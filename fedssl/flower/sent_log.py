"""A site's own record of what left it."""

import json
from datetime import UTC, datetime
from pathlib import Path

from fedssl.flower.records import ROW
from fedssl.flower.wire import Payload

FORMAT_VERSION = 1


def log_sent(path: Path, kind: str, round: int | None, reply: Payload) -> None:
    """One line of JSON: the plain values as they are, and each tensor's name, shape and size."""
    sent = reply.tensors()
    tensors = [
        {"name": name, "shape": list(t.shape), "type": str(t.dtype)[6:], "bytes": t.nbytes}
        | ({"values": t.tolist()} if kind == ROW else {})
        for name, t in sent.items()
    ]
    entry = {
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "round": round,
        "message": kind,
        "bytes": sum(t.nbytes for t in sent.values()),
        "facts": reply.facts,
        "tensors": tensors,
        "format_version": FORMAT_VERSION,
    }
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with path.open("a", encoding="utf-8") as file:
        print(json.dumps(entry), file=file)
