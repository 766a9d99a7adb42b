"""Recognises a full disk or a lack of memory behind another library's error."""

import errno
import os
import re

_DISK_FULL = (errno.ENOSPC, errno.EFBIG, errno.EDQUOT)
# torch has a class for this on CUDA alone.
_OUT_OF_MEMORY = re.compile("out of memory|can't allocate memory|not enough memory|_ALLOC_FAILED")


def shortage(error: BaseException | None) -> str | None:
    """Returns one line with the remedy if a full disk or a lack of memory caused the error.

    It looks through the whole chain of the error's causes, and returns None if it finds neither.
    """
    while error is not None:
        if os_error := re.search(r"\(os error (\d+)\)", str(error)):  # from safetensors
            error = OSError(int(os_error[1]), os.strerror(int(os_error[1])))
        if isinstance(error, OSError) and error.errno in _DISK_FULL:
            return (
                f"cannot write {error.filename or 'a file'} ({error.strerror}): make room on the "
                "disk, or choose another with --out or --data.root"
            )
        if isinstance(error, MemoryError) or (
            isinstance(error, RuntimeError) and _OUT_OF_MEMORY.search(str(error))
        ):
            return (
                "out of memory: lower --batch_size, --data.image_size, --views.count or the "
                "model's size, or try --precision bf16, or more --devices with --parallel batch"
            )
        error = error.__cause__ or error.__context__
    return None
