"""Times a round against its bare training steps, which shows the cost of simulating clients."""

import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from fedssl.data import Batches, ImageData
from fedssl.data.partitions import IID
from fedssl.federation import Federation
from fedssl.methods import SimCLR
from fedssl.run.hardware import Hardware
from fedssl.site.precision import PrecisionName, precision_plugin

_CLIENTS, _STEPS, _ROUNDS = 2, 4, 4


class RoundTime(NamedTuple):
    """The seconds of a round, and those of as many steps in a plain loop on a ready batch."""

    round_s: float
    bare_steps_s: float


def time_round(hardware: Hardware, precision: PrecisionName) -> RoundTime:
    """Times a few rounds of a small SimCLR federation, and then their steps in a plain loop.

    It returns the shortest time of each kind, after a first round that only warms up.
    """
    encoder, size = ("small_cnn", 32) if hardware.device_type == "cpu" else ("resnet18", 128)
    federation = Federation(
        SimCLR(encoder=encoder, hidden_dim=256, lr=0.01),
        ImageData("demo", limit=2 * _CLIENTS * size),
        partition=IID(clients=_CLIENTS),
        batch_size=size,
        local_steps=_STEPS,
        precision=precision,
        compile=False,
    )
    ends: list[float] = []

    def note_time(*_: object) -> None:
        next(federation.parameters()).sum().item()  # waits for the device
        ends.append(time.perf_counter())

    hardware.rehearse(federation, _ROUNDS, note_time)
    _take_bare_steps(federation, precision, note_time)
    durations = np.diff(np.reshape(ends, (2, _ROUNDS)))
    return RoundTime(*durations.min(axis=1).tolist())


def _take_bare_steps(federation: Federation, precision: str, after: Callable[[], None]) -> None:
    """Takes each round's number of steps in a plain loop, and calls `after` at the end of each."""
    device, rows = federation.pixels.device, np.arange(federation.plan.batch_size)
    method, plugin = federation.method.to(device), precision_plugin(precision, device.type)
    (batch,) = Batches(federation.pixels, [rows], federation.views, np.random.default_rng(0))
    optimizer = torch.optim.SGD(method.parameters(), method.lr)
    for _ in range(_ROUNDS):
        for _ in range(_CLIENTS * _STEPS):
            optimizer.zero_grad()
            with plugin.forward_context():
                loss = method.loss(batch)
            loss.backward()
            optimizer.step()
        after()
