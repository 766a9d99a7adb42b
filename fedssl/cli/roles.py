"""What the commands of a deployment do first."""

import os
import sys
import threading
from importlib.util import find_spec

from fedssl.errors import UsageError


def need_flower() -> None:
    if not find_spec("flwr"):
        raise UsageError('a deployment needs Flower: pip install "fedssl[flower]"')
    os.environ["FLWR_TELEMETRY_ENABLED"] = "0"


def become(role: str, action: str, is_attached: bool) -> None:
    """From here on, every file that the process writes is its owner's alone."""
    need_flower()
    from fedssl.flower.kit import ACTIONS

    if action not in ACTIONS[role]:
        raise UsageError(f"fedssl {role} cannot {action}: use one of {', '.join(ACTIONS[role])}")
    os.umask(0o077)
    if is_attached:
        threading.Thread(target=_leave_with_parent, daemon=True).start()


def _leave_with_parent() -> None:
    sys.stdin.read()
    os._exit(0)
