"""Quicker float32 matrix products on the CPUs for which torch's usual library is slow."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def quick_products() -> Iterator[None]:
    """On recent AMD CPUs, oneDNN multiplies three times as fast as MKL.

    torch calls it only when it may round to bf16, which oneDNN does only where there is AMX.
    """
    if not _is_quicker_and_exact() or torch.get_float32_matmul_precision() != "highest":
        yield
        return
    with _allowing_bf16():
        yield


@contextmanager
def _allowing_bf16() -> Iterator[None]:
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


@functools.cache
def _is_quicker_and_exact() -> bool:
    cpu = torch.cpu.get_capabilities()
    # A GPU would take the same setting as leave to use TF32.
    if torch.cuda.is_available() or not cpu.get("avx512_bf16") or cpu.get("amx_tile"):
        return False
    matrix = torch.full((256, 256), 1 + 2**-12)  # bf16 would make that 1
    with torch.autocast("cpu", enabled=False), _allowing_bf16():
        return bool((matrix @ torch.eye(256)).equal(matrix))
