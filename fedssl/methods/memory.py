"""Refuses sizes that cannot fit in memory, before the system kills the process for them."""

import psutil

from fedssl.errors import UsageError


def check_memory(flag: str, values: int) -> None:
    """Refuses a flag for which training holds this many float32 values, if they cannot fit."""
    needed, memory = 4 * values / 2**30, psutil.virtual_memory().total / 2**30
    if needed > memory:
        raise UsageError(
            f"--{flag} asks for at least {needed:.0f} GiB of memory, and this machine has "
            f"{memory:.0f}: lower it"
        )
