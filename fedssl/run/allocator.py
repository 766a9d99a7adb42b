"""Has the C library keep the memory that one step frees for the next."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    """glibc hands each step's activations back to the kernel, which must zero them anew for the
    next. That is about 7% of a small network's time on a CPU."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**25)  # the most that it accepts
        libc.mallopt(_M_TRIM_THRESHOLD, 2**29)
