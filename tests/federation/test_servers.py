import numpy as np
import pytest
import torch
from helpers import federation, trainer

import fedssl
from fedssl import FedAdagrad, FedAdam, FedAvg, FedAvgM, FedYogi


def reference_steps(name, updates, lr):
    m = v = np.zeros(updates.shape[1])
    for t, d in enumerate(updates, start=1):
        if name == "FedAvg":
            yield lr * d
        elif name == "FedAvgM":
            m = 0.9 * m + d
            yield lr * m
        elif name == "FedAdagrad":
            v = v + d**2
            yield lr * d / (np.sqrt(v) + 1e-3)
        elif name == "FedYogi":
            m, v = 0.9 * m + 0.1 * d, v - 0.01 * d**2 * np.sign(v - d**2)
            yield lr * m / (np.sqrt(v) + 1e-3)
        else:
            m, v = 0.9 * m + 0.1 * d, 0.999 * v + 0.001 * d**2
            yield lr * m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)


@pytest.mark.parametrize("cls", [FedAvg, FedAvgM, FedAdam, FedYogi, FedAdagrad])
def test_servers_follow_their_formulas(cls):
    updates = np.random.default_rng(0).normal(size=(8, 5)) * np.logspace(0, -3, 8)[:, None]
    weight = torch.zeros(5, dtype=torch.float64, requires_grad=True)
    optimizer = cls(lr=0.3).optimizer([weight])
    path = np.cumsum(list(reference_steps(cls.__name__, updates, 0.3)), axis=0)
    for update, expected in zip(updates, path, strict=True):
        weight.grad = -torch.tensor(update)
        optimizer.step()
        np.testing.assert_allclose(weight.detach(), expected, rtol=1e-9)


class Quadratic(fedssl.Method):
    """Client m minimises a_m (w - c_m)^2 / 2."""

    def build(self, spec):
        self.encoder = torch.nn.Identity()
        self.w = torch.nn.Parameter(torch.zeros(()))

    def loss(self, batch):
        a, c = [(1, 0), (4, 1)][batch.client]
        return a * (self.w - c) ** 2 / 2


def solve(data, rounds, **options):
    equal = fedssl.Average(weighting="equal")
    two = fedssl.IID(clients=2)
    module = federation(data, Quadratic(lr=0.1), partition=two, algorithm=equal, **options)
    trainer(rounds).fit(module)
    return module.method.w.item()


@pytest.mark.parametrize(("steps", "rounds", "fixed_point"), [(1, 40, 0.8), (10, 8, 0.60413)])
def test_fedavg_reaches_the_known_fixed_point(data, steps, rounds, fixed_point):
    found = solve(data, rounds, server=FedAvg(), local_steps=steps)
    assert found == pytest.approx(fixed_point, abs=2e-5)


def test_the_server_rate_follows_its_schedule(data):
    w = 0
    for rate in (0.25, 0.5, 0.5, 0.25):
        w += rate * -0.1 * (w + 4 * (w - 1)) / 2
    server = FedAvg(0.5, schedule="linear", warmup=2)
    assert solve(data, 4, server=server, local_steps=1) == pytest.approx(w)


def test_muon_applies_its_quintic_to_the_singular_values_of_the_momentum():
    rng = np.random.default_rng(0)
    shapes = [(6, 2, 3, 3), (9, 4), (5,)]
    weights = [torch.zeros(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    updates = [rng.normal(size=(4, *shape)) for shape in shapes]
    optimizer = fedssl.FedMuon(lr=0.3).optimizer(weights)
    for step in range(4):
        for weight, own in zip(weights, updates, strict=True):
            weight.grad = -torch.tensor(own[step])
        optimizer.step()
    for weight, own in zip(weights[:2], updates, strict=False):
        m = expected = 0
        for d in own.reshape(4, len(weight), -1):
            m = 0.9 * m + 0.1 * d
            u, s, vt = np.linalg.svd(0.9 * m + 0.1 * d, full_matrices=False)
            s /= np.linalg.norm(s)
            for _ in range(5):
                s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
            assert ((s > 0.68) & (s < 1.21)).all()
            expected += 0.3 * 0.2 * max(d.shape) ** 0.5 * (u * s) @ vt
        np.testing.assert_allclose(weight.detach().flatten(1), expected, atol=1e-9)
    adam = sum(reference_steps("FedAdam", updates[2], 0.3))
    np.testing.assert_allclose(weights[2].detach(), adam, rtol=1e-9)


def test_muon_leaves_a_layer_with_no_update_where_it_is():
    weight = torch.ones(3, 3, requires_grad=True)
    weight.grad = torch.zeros(3, 3)
    fedssl.FedMuon().optimizer([weight]).step()
    assert (weight == 1).all()
