"""A cohort's step as one batch, against each client's own Trainer."""

import re

import pytest
import torch
from helpers import SMALL, federation, fitted, state, trainer

import fedssl
from fedssl import FedAvg, SimCLR, Views
from fedssl.exchange.simulator import Simulator
from fedssl.runtime.schedules import Progress

TINY = SMALL | {"encoder": "tiny_cnn"}
EVERY_VIEW = Views(blur=0.5, turn=0.5, vertical_flip=0.5, first_scale=0.5)


class TwoKinds(fedssl.Average):
    def client_methods(self, method):
        return [method, SimCLR(**TINY, temperature=1.0)]


EXACTLY_MASKED = {"secure_aggregation": True, "secure_bits": 32}


def both_ways(data, make, **options):
    options = {"local_steps": 1, "clients_per_round": 3, "server": FedAvg()} | options
    return [fitted(data, make(), one_batch=choice, **options) for choice in (True, False)]


@pytest.mark.parametrize(
    ("cls", "settings", "options"),
    [
        (SimCLR, {"momentum": 0.9, "weight_decay": 0.1, "head_warmup": 1}, {"views": EVERY_VIEW}),
        (SimCLR, {"user_verification": 2}, {"partition": fedssl.QuantitySkew(clients=3)}),
        (SimCLR, {"user_verification": 2}, EXACTLY_MASKED),
        (SimCLR, {"user_verification": 2, "user_vectors": "clusters"}, EXACTLY_MASKED),
        (SimCLR, {"user_verification": 1, "user_vectors": "learned"}, {"dropout": 0.3}),
        (
            SimCLR,
            {"head_norm": "batch", "user_verification": 2},
            {"partition": fedssl.QuantitySkew(clients=3), **EXACTLY_MASKED},
        ),
        (fedssl.VICReg, {"statistics": "cohort", "lr": 0.01}, {}),
    ],
)
def test_it_gives_the_weights_and_metrics_of_clients_that_take_turns(data, cls, settings, options):
    together, apart = both_ways(data, lambda: cls(**TINY, **settings), batch_size=4, **options)
    assert together.simulator.works
    torch.testing.assert_close(state(together), state(apart), rtol=1e-4, atol=2e-5)
    ours, theirs = (each.trainer.callback_metrics for each in (together, apart))
    assert {name.split("/")[0] for name in theirs.keys() - ours.keys()} <= {"drift", "update"}
    assert "update/norm" in theirs.keys() - ours.keys()
    for name in ours.keys() - {"time/round_s"}:
        assert ours[name] == pytest.approx(float(theirs[name]), rel=1e-3), name


def test_a_head_with_batch_norm_takes_one_batch_in_bf16_too(data):
    def make():
        return SimCLR(**TINY, head_norm="batch", lr=0.01)

    together, apart = both_ways(data, make, precision="bf16", rounds=1)
    assert "update/norm" not in together.trainer.callback_metrics  # which only turns can give
    start, ours, theirs = (
        torch.cat([p.flatten() for p in each.parameters()])
        for each in (federation(data, make()), together, apart)
    )
    assert (ours - theirs).norm() < 0.1 * (theirs - start).norm()
    torch.testing.assert_close(state(together), state(apart), rtol=0.02, atol=2e-3)


def test_batches_of_unequal_sizes_take_turns(data):
    options = {"partition": fedssl.QuantitySkew(clients=3), "batch_size": 100}
    together, apart = both_ways(data, lambda: SimCLR(**TINY, user_verification=1), **options)
    torch.testing.assert_close(state(together), state(apart), rtol=0, atol=0)


def test_a_loss_that_cannot_be_batched_takes_turns_and_says_so_once(data, capsys):
    class Branching(SimCLR):
        def objective(self, z1, z2):
            return super().objective(z1, z2) * (2 if self.batch.client == 1 else 1)

    together, apart = both_ways(data, lambda: Branching(**TINY, user_verification=1))
    torch.testing.assert_close(state(together), state(apart), rtol=0, atol=0)
    assert capsys.readouterr().out.count("The clients take turns") == 1


@pytest.mark.parametrize(
    ("method", "options", "words"),
    [
        (SimCLR(**TINY), {"local_steps": 2}, "--local_steps 1"),
        (SimCLR(**TINY, optimizer="adam"), {}, "--optimizer sgd"),
        (SimCLR(**TINY, gradient_clip=1), {}, "--gradient_clip"),
        (SimCLR(**TINY, norm="batch"), {}, "BatchNorm"),
        (fedssl.BYOL(**TINY), {}, "local state"),
        (SimCLR(**TINY), {"algorithm": fedssl.FedProx()}, "--algorithm Average"),
        (SimCLR(**TINY), {"algorithm": TwoKinds()}, "--algorithm Average"),
        (SimCLR(**TINY), {"privacy": fedssl.Privacy(noise_multiplier=1)}, "each update"),
    ],
)
def test_where_the_result_would_differ_the_clients_take_turns(data, capsys, method, options, words):
    module = fitted(data, method, rounds=1, one_batch=True, **{"local_steps": 1} | options)
    assert type(module.simulator) is Simulator
    assert re.search(f"--one_batch.*{words}", capsys.readouterr().out)


@pytest.mark.parametrize("pooled", [False, True])
def test_views_grow_to_their_full_side(data, pooled):
    sides = []

    class Noting(SimCLR):
        def objective(self, z1, z2):
            if torch.is_grad_enabled():  # and so not the trial on a made-up batch
                sides.append(self.batch.views.shape[-1])
            return super().objective(z1, z2)

    views, method = Views(first_scale=0.5, growth=0.8), Noting(**TINY)
    if pooled:
        trainer(5).fit(method, fedssl.Pooled(data, views=views, batch_size=100))
    else:
        fitted(data, method, rounds=5, views=views, local_steps=1, clients_per_round=1)
    assert sides == [8, 10, 12, 14, 16]
    assert all(Views().scale(Progress(done, 5)) == 1 for done in range(5))
