"""Random streams named by purpose, round and client, so order and resume change nothing."""

import random
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from lightning.pytorch.utilities.seed import isolate_rng


def stream(seed: int, purpose: str, *keys: int) -> np.random.Generator:
    """An independent generator for each combination of arguments."""
    return np.random.default_rng([seed, zlib.crc32(purpose.encode()), *keys])


def seed_globals(seed: int, purpose: str, *keys: int) -> None:
    """Seed the global generators, from which initialisers, dropout and users' code draw."""
    value = int(stream(seed, purpose, *keys).integers(2**32))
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
    """Seed the global generators within a block, and restore them after it."""
    with isolate_rng(include_cuda=torch.cuda.is_initialized()):
        seed_globals(seed, purpose, *keys)
        yield
