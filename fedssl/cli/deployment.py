"""What `fedssl deploy`, `fedssl server` and `fedssl site` do before anything else."""

import os
import sys
import threading
from importlib.util import find_spec

from fedssl.errors import UsageError


def require_flower() -> None:
    """Refuses to go on without Flower, and turns off its reports to its makers."""
    if not find_spec("flwr"):
        raise UsageError('a deployment needs Flower: pip install "fedssl[flower]"')
    os.environ["FLWR_TELEMETRY_ENABLED"] = "0"


def start_as(role: str, action: str, is_attached: bool) -> None:
    """Prepares this process to be a server or a site. Only its owner can read what it then writes.

    Args:
        role: "server" or "site".
        action: What it is asked to do, which must be one of that role's actions.
        is_attached: Whether to exit when the standard input closes, as it does if the parent dies.
    """
    require_flower()
    from fedssl.flower.kit import ACTIONS

    if action not in ACTIONS[role]:
        raise UsageError(f"fedssl {role} cannot {action}: use one of {', '.join(ACTIONS[role])}")
    os.umask(0o077)
    if is_attached:
        threading.Thread(target=_exit_when_input_closes, daemon=True).start()


def _exit_when_input_closes() -> None:
    sys.stdin.read()
    os._exit(0)
