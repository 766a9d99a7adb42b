"""Trains the given cases on as many ranks as torchrun started, and saves each rank's results.

Starting processes takes far longer than these fits, so one launch serves all cases.
"""

import json
import os
import sys
from unittest import mock

import numpy as np
import torch
from helpers import METHODS, SMALL, federation, state, trainer
from smooth import smooth
from torch import nn

import fedssl
from fedssl.callbacks import KNN, EffectiveRank
from fedssl.data import Assignment
from fedssl.site.trainers import OneProcessGroup

CASES = [
    *[(cls.__name__, mode) for cls in METHODS for mode in ("clients", "batch", "pooled")],
    *[
        (name, mode)
        for name in ("Mixture", "Median", "Lone", "Own")
        for mode in ("clients", "batch")
    ],
    ("Own", "pooled"),
    ("BatchNorm", "clients"),
    ("StockDDP", "clients"),
    ("StockDDP", "pooled"),
]
# One for each way in which ranks work together.
MAIN_CASES = (
    *[("SimCLR", "clients"), ("Mixture", "batch"), ("BYOL", "pooled")],
    *[("Lone", "clients"), ("BatchNorm", "clients"), ("StockDDP", "clients")],
    *[("Own", "clients"), ("Own", "pooled")],
)
OTHER_CASES = tuple(case for case in CASES if case not in MAIN_CASES)


class Unequal(fedssl.Partition):
    def assign(self, labels, rng):
        return Assignment(np.split(rng.permutation(len(labels)), [5, 16, 37]))


class Median(fedssl.Average):
    def aggregate(self, round, uploads):
        deltas = [update.delta for update in uploads]
        return {
            name: torch.stack([d[name] for d in deltas]).median(dim=0)[0] for name in round.weights
        }


def secret_noise(data, mode, ranks):
    """What one private round adds to a model that does not train."""
    privacy = fedssl.Privacy(noise_multiplier=3, clip=0.1)
    method = fedssl.SimCLR(**SMALL, lr=0)
    module = federation(data, method, privacy=privacy, server=fedssl.FedAvg(), parallel=mode)
    before = torch.cat([p.flatten() for p in method.parameters()])
    trainer(1, devices=ranks, strategy=OneProcessGroup()).fit(module)
    return (torch.cat([p.flatten() for p in method.parameters()]) - before).detach()


def with_own_module(data, mode, ranks, seed):
    """The weights after one round from a user's module, whose first weights this seed draws."""
    torch.manual_seed(seed)
    module = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 16 * 16, 8))
    method = smooth(fedssl.SimCLR)(**SMALL | {"encoder": module}, lr=0.003)
    fitter = trainer(1, devices=ranks, strategy="auto" if ranks == 1 else OneProcessGroup())
    if mode == "pooled":
        fitter.fit(method, fedssl.Pooled(data, batch_size=23))
        return state(method)
    fitter.fit(run := federation(data, method, server=fedssl.FedAvg()))
    return state(method) | {f"start.{name}": tensor for name, tensor in run.start.items()}


def fit(data, name, mode, ranks):
    cls = next((method for method in METHODS if method.__name__ == name), fedssl.SimCLR)
    settings = SMALL | {"user_verification": 1, "lr": 0.003}
    options = {"clients_per_round": 3, "server": fedssl.FedAvgM()}
    if name == "Mixture":
        cls = fedssl.KernelInfoNCE
        settings |= {"mixture": "concatenation", "temperature_schedule": "learned"}
    if name == "Own":  # a script's module starts with other weights in each process
        torch.manual_seed(int(os.environ.get("RANK", 0)))
        settings["encoder"] = nn.Sequential(nn.Conv2d(3, 8, 5, 4), nn.Tanh())
    settings |= {"norm": "batch"} if name == "BatchNorm" else {}
    options |= {"algorithm": Median()} if name == "Median" else {}
    settings |= {"user_vectors": "learned"} if name == "Lone" else {}
    options |= {"clients_per_round": 1} if name == "Lone" else {}

    strategy = "auto" if ranks == 1 else "ddp" if name == "StockDDP" else OneProcessGroup()
    fitter = trainer(3, devices=ranks, strategy=strategy, callbacks=[KNN(), EffectiveRank()])
    method = smooth(cls)(**settings)
    with mock.patch("torch.distributed.all_reduce", wraps=torch.distributed.all_reduce) as reduce:
        if mode == "pooled":
            fitter.fit(method, fedssl.Pooled(data, batch_size=23))
        else:
            fitter.fit(
                federation(data, method, partition=Unequal(clients=4), parallel=mode, **options)
            )
    size = sum(p.numel() for p in method.encoder.parameters())
    metrics = ("train/loss", "rank/effective", "knn/accuracy")
    return {
        "weights": state(method),
        "metrics": {metric: fitter.callback_metrics[metric] for metric in metrics},
        "large_reductions": sum(call.args[0].numel() > size for call in reduce.call_args_list),
    }


if __name__ == "__main__":
    images, out = fedssl.ImageData(sys.argv[1]), sys.argv[2]
    size = int(os.environ["WORLD_SIZE"])
    results = {tuple(case): fit(images, *case, size) for case in json.loads(sys.argv[3])}
    results |= {mode: secret_noise(images, mode, size) for mode in ("clients", "batch")}
    for mode in ("clients", "pooled"):
        results["own", mode] = with_own_module(images, mode, size, seed=int(os.environ["RANK"]))
    torch.save(results, f"{out}/{os.environ['RANK']}.pt")
