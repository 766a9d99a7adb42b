"""The time of a round, and that of its training steps alone."""

import time
from collections.abc import Callable

import numpy as np
import torch

from fedssl.data import Batches, ImageData
from fedssl.data.partitions import IID
from fedssl.federation import Federation
from fedssl.methods import SimCLR
from fedssl.run.hardware import Hardware
from fedssl.site.precision import PrecisionName, precision_plugin

_CLIENTS, _STEPS, _ROUNDS = 2, 4, 4


def time_round(hardware: Hardware, precision: PrecisionName) -> dict[str, float]:
    """The seconds of the quickest round, and of as many steps on a ready batch."""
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
    rounds, bare = np.diff(np.reshape(ends, (2, _ROUNDS))).min(axis=1).tolist()
    return {"round_s": rounds, "bare_steps_s": bare}


def _take_bare_steps(federation: Federation, precision: str, after: Callable[[], None]) -> None:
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
