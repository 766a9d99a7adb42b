"""Errors that the command line reports in one line, and the checks that raise them."""

import errno
import math
import operator
import re
from collections.abc import Collection

COLLAPSE = (
    "the representation has collapsed to very few dimensions. If it does not recover, try a lower "
    "--lr or --server.lr, a --server.warmup, or a lower --method.temperature"
)
_NO_ROOM = (errno.ENOSPC, errno.EFBIG, errno.EDQUOT)
# torch has a class for this on CUDA alone.
_NO_MEMORY = re.compile("out of memory|can't allocate memory|not enough memory|_ALLOC_FAILED")


class UsageError(ValueError):
    """A mistake of the user's. The message names the flag or file, and the remedy."""


class Diverged(FloatingPointError):
    """Training produced weights that are not finite."""


def shortage(error: BaseException | None) -> str | None:
    """One line with the remedy, if a full disk or a lack of memory lies behind the error."""
    while error is not None:
        if isinstance(error, OSError) and error.errno in _NO_ROOM:
            return (
                f"cannot write {error.filename or 'a file'} ({error.strerror}): make room on the "
                "disk, or choose another with --out or --data.root"
            )
        if isinstance(error, MemoryError) or (
            isinstance(error, RuntimeError) and _NO_MEMORY.search(str(error))
        ):
            return (
                "out of memory: lower --batch_size, --data.image_size or the model's size, or "
                "try --precision bf16, or more --devices with --parallel batch"
            )
        error = error.__cause__ or error.__context__
    return None


def check_range(
    flag: str,
    value: float | None,
    *,
    above: float | None = None,
    at_least: float | None = None,
    below: float | None = None,
    at_most: float | None = None,
) -> None:
    """Refuse a value that is out of bounds or not finite. None, an unset option, passes."""
    if value is None:
        return
    given = [
        ("above", operator.gt, above),
        ("at least", operator.ge, at_least),
        ("below", operator.lt, below),
        ("at most", operator.le, at_most),
    ]
    bounds = [(words, holds, bound) for words, holds, bound in given if bound is not None]
    finite = -math.inf < value < math.inf
    if not finite or not all(holds(value, bound) for _, holds, bound in bounds):
        wanted = " and ".join(f"{words} {bound}" for words, _, bound in bounds)
        raise UsageError(f"--{flag} must be {'' if finite else 'finite, '}{wanted}, not {value}")


def check_choice(flag: str, value: str | None, choices: Collection[str]) -> None:
    """Refuse a value that is not among the choices. None, an unset option, passes."""
    if value is not None and value not in choices:
        raise UsageError(f"--{flag} must be one of {', '.join(choices)}, not {value!r}")


def check_format(what: object, found: object, supported: int) -> None:
    """Refuse a stored file that this release did not write and cannot migrate."""
    if not str(found).isdigit():
        raise UsageError(f"{what} has no format version: give a file that fedssl wrote")
    if int(str(found)) > supported:
        raise UsageError(f"{what} has format {found}, newer than {supported}: upgrade fedssl")
