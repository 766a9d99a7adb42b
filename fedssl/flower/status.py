"""What `status.sh` says: who is online, how far the run is, and whom it waits for."""

import time
from collections.abc import Iterator, Mapping
from datetime import timedelta
from typing import Any

import psutil


def status_lines(status: Mapping[str, Any]) -> Iterator[str]:
    """Yields the lines for the result of `RunGrid.status`."""
    yield f"Online: {', '.join(status['online']) or 'no site'}."
    if status["offline"]:
        yield f"Offline: {', '.join(status['offline'])}."
    if "pid" not in status or not psutil.pid_exists(status["pid"]):
        yield "No run is under way."
        return
    if "round" in status:
        left = status.get("seconds_left")
        estimate = "" if left is None else f", with about {_as_duration(left)} left"
        yield f"The run is at round {status['round']} of {status['rounds']}{estimate}."
    else:
        yield "The run is starting."
    if waits_for := status.get("waits_for"):
        now = time.monotonic()  # the run is on this machine, and has the same clock
        waited, patience = _as_duration(now - status["since"]), _as_duration(status["until"] - now)
        yield f"It has waited {waited} for {waits_for}, and gives up in {patience}."


def _as_duration(seconds: float) -> timedelta:
    return timedelta(seconds=max(round(seconds), 0))
