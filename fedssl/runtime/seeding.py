"""Derives all randomness from the run's seed, a purpose, and keys such as the round and client.

No draw then depends on an earlier one for another purpose, so the order of the clients, the number
of processes and resuming change nothing.
"""

import random
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from lightning.pytorch.utilities.seed import isolate_rng


def stream(seed: int, purpose: str, *keys: int) -> np.random.Generator:
    """Returns a new generator, which is independent for each combination of the arguments."""
    return np.random.default_rng([seed, zlib.crc32(purpose.encode()), *keys])


def seed_globals(seed: int, purpose: str, *keys: int) -> None:
    """Seeds the global generators of Python, NumPy and torch from the arguments of `stream`.

    Initialisers, dropout and users' code draw from those.
    """
    seed_globals_with(int(stream(seed, purpose, *keys).integers(2**32)))


def seed_globals_with(value: int) -> None:
    """Seeds those generators with a number below 2**32, which `torch.initial_seed` then returns."""
    random.seed(value)
    np.random.seed(value)
    # torch.manual_seed would format a stack trace for each kind of device that is not in use.
    torch.default_generator.manual_seed(value)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(value)
    elif torch.backends.mps.is_available():
        torch.mps.manual_seed(value)


@contextmanager
def seeded(seed: int, purpose: str, *keys: int) -> Iterator[None]:
    """Seeds the global generators within a block, and restores them after it."""
    isolated = isolate_rng(include_cuda=torch.cuda.is_initialized())
    isolated.__enter__()
    try:
        seed_globals(seed, purpose, *keys)
        yield
    finally:  # told of an exception, Lightning's context manager would restore nothing
        isolated.__exit__(None, None, None)
