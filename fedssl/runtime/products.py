"""Controls the precision and the speed of torch's float32 matrix products and convolutions.

torch has older global settings for that precision, and newer ones for each backend. Reading an
older one raises an error once the two disagree. So this file reads only the newer ones, and writes
the older ones, which keeps both readable for other libraries.

oneDNN (`mkldnn` in torch) and MKL are torch's two libraries for products on a CPU. AMX is the
matrix unit of recent Intel processors, and TF32 is a GPU's shortened form of float32.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

_BACKENDS: Any = torch.backends


def cpu_has_bf16() -> bool:
    """Returns whether the processor has instructions for bf16, and oneDNN may use them."""
    cpu = torch.cpu.get_capabilities()
    is_native = cpu.get("avx512_bf16") or cpu.get("amx_bf16")
    return bool(is_native and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def may_round_products() -> bool:
    """Returns whether torch's settings let this CPU round a float32 matmul's inputs to bf16."""
    is_allowed = _BACKENDS.mkldnn.matmul.fp32_precision not in ("none", "ieee")
    return is_allowed and not _is_quicker_and_exact()


@contextmanager
def without_tf32() -> Iterator[None]:
    """Within the block, a GPU's convolutions keep all of float32's digits."""
    cudnn = _BACKENDS.cudnn
    if cudnn.conv.fp32_precision != "tf32":
        yield
        return
    rnn_precision = cudnn.rnn.fp32_precision
    cudnn.allow_tf32, cudnn.conv.fp32_precision = False, "ieee"
    try:
        yield
    finally:
        cudnn.allow_tf32, cudnn.rnn.fp32_precision = True, rnn_precision


@contextmanager
def quick_products() -> Iterator[None]:
    """Within the block, float32 products use oneDNN on the CPUs where that is quicker and exact.

    On recent AMD CPUs, oneDNN multiplies three times as fast as MKL. torch calls it only when it
    may round to bf16, which oneDNN then does only where there is AMX. A user's own choice of a
    lower precision is left alone.
    """
    is_full_precision = all(each.fp32_precision in ("none", "ieee") for each in _matmul_settings())
    with _allowing_bf16() if is_full_precision and _is_quicker_and_exact() else nullcontext():
        yield


def _matmul_settings() -> list[Any]:
    return [_BACKENDS.mkldnn.matmul, _BACKENDS.cuda.matmul]


@contextmanager
def _allowing_bf16() -> Iterator[None]:
    """Within the block, torch may round the factors of float32 products to bf16."""
    before = [each.fp32_precision for each in _matmul_settings()]
    torch.set_float32_matmul_precision("medium")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")
        for each, precision in zip(_matmul_settings(), before, strict=True):
            each.fp32_precision = precision


@functools.cache
def _is_quicker_and_exact() -> bool:
    """Returns whether allowing bf16 only switches this machine to oneDNN, and rounds nothing."""
    cpu = torch.cpu.get_capabilities()
    # On a GPU, the same setting would turn on TF32.
    if torch.cuda.is_available() or not cpu.get("avx512_bf16") or cpu.get("amx_tile"):
        return False
    matrix = torch.full((256, 256), 1 + 2**-12)  # bf16 would make that 1
    with torch.autocast("cpu", enabled=False), _allowing_bf16():
        return bool((matrix @ torch.eye(256)).equal(matrix))
