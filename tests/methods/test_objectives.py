"""MoCo, Barlow Twins, VICReg, SogCLR and iSogCLR against their formulas and lightly."""

import math

import pytest
import torch
from helpers import SMALL, batch_of, built, fitted, rows, run_example, summary, trainer
from hypothesis import given
from hypothesis import strategies as st
from lightly.loss import VICRegLoss
from oracles import assert_same_loss, projections, views_of

import fedssl
from fedssl import ISogCLR, MoCo, SogCLR
from fedssl.losses.global_contrastive import global_contrast


@given(st.integers(2, 12), st.integers(2, 9), st.floats(0.1, 3))
def test_vicreg_matches_lightly(count, width, scale):
    z = projections(count, width, scale=scale)
    ours = fedssl.VICReg(3, 5, 7, scale=0.5).objective(*z)
    assert_same_loss(ours, 0.5 * VICRegLoss(3, 5, 7)(*z), z, tolerance=1e-3)


def test_barlow_twins_follows_its_formula():
    z = projections(50, 4)
    a, b = ((x - x.mean(0)) / (x.var(0, correction=0) + 1e-5).sqrt() for x in z)
    c = a.T @ b / 50
    terms = [
        (1 - c[i, k]) ** 2 if i == k else 0.3 * c[i, k] ** 2 for i in range(4) for k in range(4)
    ]
    assert_same_loss(fedssl.BarlowTwins(0.3, projection_dim=4).objective(*z), sum(terms) / 4, z)


@pytest.mark.parametrize(("gamma", "share"), [(None, 1), (1, 1), (0.5, 0.2)])
def test_moco_follows_its_formula(gamma, share):
    method = built(MoCo, temperature=0.4, queue_size=7, gamma=gamma, mixture_weight=share)
    for parameter in method.target.parameters():
        parameter += 0.05 * torch.randn_like(parameter)
    batch, reference = batch_of(3), 0
    queries, keys = (
        views_of(*network(batch.views.flatten(0, 1)).chunk(2))
        for network in (method.online(), method.target)
    )
    for row, query in enumerate(queries):
        key, queue = keys[(row + 3) % 6], method.queue.double()
        if gamma is None:
            reference += (torch.cat([key[None], queue]) @ query / 0.4).logsumexp(
                0
            ) - key @ query / 0.4
            continue
        for weight, power, tau in [(share, gamma, 0.4), (1 - share, 2, 0.3)]:
            negatives = (-((queue - query).norm(dim=1) ** power) / tau).logsumexp(0)
            reference += weight * ((key - query).norm() ** power / tau + negatives)
    assert_same_loss(method.loss(batch), reference / 6, list(method.projector.parameters()), 1e-3)


def test_each_clients_queue_holds_its_own_last_keys(data):
    keys = {}

    class Spy(MoCo):
        def loss(self, batch):
            made = self.target(batch.views.flatten(0, 1))
            keys.setdefault(int(batch.client), []).append(made / made.norm(dim=1, keepdim=True))
            return super().loss(batch)

    module = fitted(data, Spy(queue_size=29, **SMALL), rounds=2, clients_per_round=4)
    assert len(keys) == 4
    for client, made in keys.items():
        torch.testing.assert_close(module.states.load(client)["queue"], torch.cat(made)[-29:])


def cosines_of(views, row):
    n = len(views) // 2
    negatives = torch.stack([views[row] @ v for k, v in enumerate(views) if k % n != row % n])
    return views[row] @ views[(row + n) % (2 * n)], negatives


@given(st.integers(2, 6), st.floats(0.01, 1))
def test_without_memory_the_gradients_are_those_of_the_global_objective(count, coldest):
    z, taus = projections(count), torch.linspace(coldest, 1, count).requires_grad_()
    views, objective = views_of(*z), 0
    for row in range(2 * count):
        (positive, negatives), tau = cosines_of(views, row), taus[row % count]
        objective += tau * (((negatives - positive) / tau).logsumexp(0) - math.log(len(negatives)))
    step = global_contrast(*z, taus.detach(), torch.randn(count), gamma=1)
    *expected, slope = torch.autograd.grad(objective / count, [*z, taus])
    close = {"atol": 1e-4, "rtol": 1e-3}
    torch.testing.assert_close(list(torch.autograd.grad(step.surrogate, z)), expected, **close)
    torch.testing.assert_close(step.slope, slope * count / 2, **close)


def test_isogclr_follows_the_authors_steps_through_first_and_later_visits():
    method = built(ISogCLR, temperature=0.3, gamma=0.6, rho=0.2, eta=0.5, beta=0.7)
    u, m, tau = [None] * 20, [0.0] * 20, [0.3] * 20
    for seed, indices in enumerate([[0, 1, 2], [2, 3, 0], [0, 3, 9]]):
        z, batch, loss = projections(3, seed=seed), batch_of(3), 0
        batch.indices, views = torch.tensor(indices), views_of(*z)
        for row, image in enumerate(indices):
            means, slopes = [], []
            for view in (row, row + 3):
                positive, s = cosines_of(views, view)
                e = (s.detach() / tau[image]).exp()
                means.append(e.mean() if u[image] is None else 0.4 * u[image] + 0.6 * e.mean())
                slopes.append(
                    means[-1].log() + 0.2 - (e / means[-1] * s.detach()).mean() / tau[image]
                )
                loss += (e / means[-1] * s).mean() - positive
            u[image], m[image] = sum(means) / 2, 0.3 * m[image] + 0.7 * float(sum(slopes)) / 2
            tau[image] = min(max(tau[image] - 0.5 * m[image], 0.05), 0.7)
        method.batch = batch
        assert_same_loss(method.objective(*z), loss / 3, z)
    assert method.temperatures.tolist() == pytest.approx(tau, abs=1e-5)


def test_equal_negatives_drive_the_temperature_to_its_minimum():
    method = built(ISogCLR, eta=0.1)
    for _ in range(5):
        method.batch = batch_of()
        method.objective(torch.eye(6), torch.eye(6))
    assert method.temperatures.tolist() == pytest.approx([0.05] * 6 + [0.1] * 14)


@pytest.mark.parametrize("precision", ["16", "bf16"])
def test_a_cold_sogclr_stays_finite_in_half_precision(data, precision):
    module = fitted(data, SogCLR(0.005, **SMALL), precision=precision, clients_per_round=4)
    assert module.per_image("log_u").isfinite().all()
    assert module.per_image("log_u").max() > 89  # whose exp float32 cannot hold


def test_per_image_state_stays_with_its_client(data):
    module = fitted(data, ISogCLR(**SMALL), rounds=1)
    visited = sorted(module.states.rounds)
    moved = (module.per_image("temperatures") != 0.1).nonzero()[:, 0].tolist()
    assert set(moved) == {row for client in visited for row in module.clients[client].rows}
    assert len(module.states.load(visited[0])["log_u"]) == len(module.clients[visited[0]].rows)
    assert not module.method.seen.any()


def test_individual_temperatures_are_logged_as_a_distribution(data):
    callback = fedssl.callbacks.TemperatureDynamics()
    method, fitter = ISogCLR(**SMALL, eta=0.1), trainer(2, callbacks=[callback])
    fitter.fit(method, fedssl.Pooled(data, batch_size=16))
    logged, own = fitter.callback_metrics, method.temperatures
    assert logged["temperature/p05"] < logged["temperature/p95"]
    assert logged["temperature/p75"] == pytest.approx(own.quantile(0.75))
    assert logged["temperature/mean"] == pytest.approx(own.mean())
    assert logged["temperature_by_class/class1"] == pytest.approx(
        own[data.train.labels == 1].mean()
    )


def test_a_federation_logs_its_clients_temperatures(train):
    run = train("--method=ISogCLR", "--method.eta=0.1")
    assert (
        rows(run)[0]["temperature/mean"] == pytest.approx(0.1) != summary(run)["temperature/mean"]
    )


@pytest.mark.slow
def test_the_block_model_example_finds_the_spectral_clusters(capsys, tmp_path):
    run_example("block_model")
    lines = capsys.readouterr().out.splitlines()
    assert [line.endswith("Rand index 1.000") for line in lines[:2]] == [True, True]
    assert all(float(line.split("cosine ")[1][:5]) > 0.9 for line in lines[:2])
    assert (tmp_path / "block_model.png").stat().st_size > 10_000
