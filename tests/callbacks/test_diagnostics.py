import itertools
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import fitted, rows, summary
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import recall_score

import fedssl
from fedssl.callbacks import LinearProbe, Measure
from fedssl.data import ImageSet
from fedssl.evaluation import fit_probe, geometry
from fedssl.evaluation.fairness import ClientTest, label_skew, worst_tenth
from fedssl.evaluation.information import identity_bound, info_nce_bound
from fedssl.exchange.round_metrics import drift_metrics
from fedssl.runtime.intervals import mean_interval, paired_p_value, wilson_interval


def test_the_bound_nears_the_information_of_two_gaussians():
    rho, x, noise = 0.8, torch.randn(2000), torch.randn(2000)
    y = rho * x + math.sqrt(1 - rho**2) * noise
    ratio = (x[:, None] ** 2 - (x[:, None] - rho * y) ** 2 / (1 - rho**2)) / 2  # the best critic
    in_this_sample = ratio.diagonal().mean().item() - math.log(1 - rho**2) / 2
    assert info_nce_bound(ratio) == pytest.approx(in_this_sample, abs=0.01)


@given(st.integers(2, 30), st.floats(0, 100))
def test_no_critic_passes_the_ceiling(count, scale):
    assert info_nce_bound(scale * (torch.eye(count) + torch.rand(count))) <= math.log(count) + 1e-6


def test_the_bounds_at_their_limits():
    assert info_nce_bound(100 * torch.eye(8)) == pytest.approx(math.log(8))
    assert info_nce_bound(torch.zeros(8, 8)) == pytest.approx(0, abs=1e-6)
    assert identity_bound(100 * torch.eye(5)[[3, 3]], 3) == pytest.approx(math.log(5))
    assert identity_bound(torch.zeros(4, 5), 3) == pytest.approx(-math.log(5))


def test_alignment_and_uniformity_match_loops():
    z1, z2 = torch.randn(2, 9, 5)
    u1, u2 = ([v / v.norm() for v in z] for z in (z1, z2))
    near = np.mean([(a - b).square().sum() for a, b in zip(u1, u2, strict=True)])
    apart = [math.exp(-2 * (a - b).square().sum()) for a, b in itertools.combinations(u1, 2)]
    assert geometry.alignment(z1, z2) == pytest.approx(near, rel=1e-5)
    assert geometry.uniformity(z1) == pytest.approx(math.log(np.mean(apart)), rel=1e-5)
    assert geometry.uniformity(torch.ones(4, 3)) == 0


@pytest.mark.parametrize("shape", [(30, 4), (4, 30)])
def test_the_spectrum_is_that_of_numpys_covariance(shape):
    points = torch.randn(shape) + 5
    expected = np.linalg.eigvalsh(np.cov(points.T, bias=True))[::-1][:4]
    np.testing.assert_allclose(geometry.covariance_spectrum(points), expected, atol=1e-9)


def test_the_cross_spectrum_steps_up_when_the_linear_model_says():
    strengths = torch.tensor([1, 0.5, 0.25], dtype=torch.float64)
    inputs, weights, crossed = (3 * strengths).sqrt().diag(), torch.full_like(strengths, 1e-3), {}
    for step in range(1, 4000):
        weights -= 0.002 * 4 * strengths * weights * (strengths * weights**2 - 1)
        for k in (geometry.cross_spectrum(inputs * weights, inputs * weights) > 0.5).nonzero():
            crossed.setdefault(int(k), 0.002 * step)
    assert crossed == pytest.approx({0: 1.727, 1: 3.627, 2: 7.601}, rel=0.01)


@given(st.integers(2, 8), st.integers(0, 1000))
def test_drift_from_lengths_alone_matches_the_updates_themselves(count, seed):
    rng = np.random.default_rng(seed)
    updates, weights = rng.normal(size=(count, 6)), rng.uniform(1, 9, count)
    mean, lengths = np.average(updates, 0, weights), np.linalg.norm(updates, axis=1)
    pairs = list(itertools.combinations(range(count), 2))
    cosines = [updates[i] @ updates[j] / lengths[i] / lengths[j] for i, j in pairs]
    counts = [(weights * lengths)[[i, j]].prod() for i, j in pairs]
    assert drift_metrics(weights, lengths, np.linalg.norm(mean)) == pytest.approx(
        {
            "drift/mean": np.average(((updates - mean) ** 2).sum(1), 0, weights) ** 0.5,
            "drift/agreement": np.average(cosines, 0, counts),
        }
    )


def test_accuracy_by_client_and_skew_by_hand():
    is_right, labels = np.array([1, 1, 1, 0, 0, 0, 0]), torch.tensor([0, 0, 1, 1, 2, 2, 2])
    held = torch.tensor([0, 0, 0, 1, 1, 2, -1, 7])
    members = np.split(np.arange(8), [2, 6])

    def scores(sites):
        splits = {"train": ImageSet(None, held), "test": ImageSet(None, labels, sites)}
        data = SimpleNamespace(targets=[], **splits)
        assignment = fedssl.Assignment(members, is_natural=True)
        tests = [ClientTest.of(member, data, assignment) for member in range(3)]
        return [test.score(is_right[test.rows]) for test in tests]

    mixed = pytest.approx((0.5, 4**2 / (2 / 2**2 + 2 + 3 / 3**2)))
    assert scores(None) == [(1, 2), mixed, None]
    assert scores(np.array([2, -1, 0, 0, 0, 0, -1])) == [(0.25, 4), mixed, (1, 1)]
    assert worst_tenth(np.arange(11.0)) == 0.5
    assert label_skew([np.array([0, 0]), np.array([1, 1, -1])]) == 0.5


def test_intervals_match_known_values_and_scipy():
    assert wilson_interval(0.751, 50_000) == pytest.approx((0.74719, 0.75477), abs=1e-5)
    assert wilson_interval(0, 10) == pytest.approx((0, 0.27754), abs=1e-5)
    test = stats.ttest_1samp(values := [0.3, 0.1, 0.5, 0.2], 0)
    assert mean_interval(values) == pytest.approx(tuple(test.confidence_interval()))
    assert paired_p_value(values) == pytest.approx(test.pvalue)


def test_a_run_logs_each_diagnostic(train):
    last = summary(train("--method.user_verification=1", "--method.user_vectors=learned"))
    assert last["mi/ceiling"] == pytest.approx(math.log(8) + math.log(4))
    assert last["mi/bound"] == pytest.approx(last["mi/local"] + last["mi/client"])
    assert last["probe/accuracy_low"] < last["probe/accuracy"] <= last["probe/accuracy_high"]
    assert last["spectrum_features/001"] > last["spectrum_features/002"] > 0
    assert 0 < last["drift/mean"] < last["update/norm"] * 1.5
    assert last["geometry/uniformity"] < 0 < last["geometry/alignment"]
    assert {"verification/accuracy", "drift/agreement"} <= last.keys()


def test_with_one_class_each_the_clients_accuracies_are_the_classes_recalls(image_folder):
    class Recalls(Measure):
        def measure(self, snapshot):
            probe = fit_probe(*snapshot.labelled("train"), len(data.classes), 1e-3)
            features, labels = snapshot.labelled("test")
            recalls[:] = recall_score(labels, probe(features).argmax(1), average=None)
            return {}

    class ByClass(fedssl.Partition):
        def assign(self, labels, rng):
            return [np.flatnonzero(labels == k) for k in np.unique(labels)]

    recalls, data = [], fedssl.ImageData(str(image_folder))
    data.test.labels[(data.test.labels == 0).nonzero()[:2]] = 1  # so that the recalls differ
    measures = [LinearProbe(), Recalls()]
    module = fitted(data, rounds=1, callbacks=measures, partition=ByClass(clients=3))
    metrics = module.trainer.callback_metrics
    assert metrics["probe_clients/worst_tenth"] == pytest.approx(min(recalls))
    assert metrics["probe_clients/mean"] == pytest.approx(np.mean(recalls))
    assert min(recalls) < np.mean(recalls)


_COLLAPSING = """
import fedssl

class Collapsing(fedssl.SimCLR):
    def on_train_batch_end(self, *_):
        *_, weight, bias = self.projector.parameters()
        weight.data.zero_()
        bias.data.fill_(1)
"""


def test_a_collapse_gives_one_plain_warning(train, tmp_path, capsys):
    assert not summary(train(out="healthy"))["rank/collapsed"]
    assert "collapse" not in capsys.readouterr().out.replace(str(tmp_path), "")
    (tmp_path / "mine.py").write_text(_COLLAPSING)
    run = train("--method=mine.Collapsing", "--server=FedAvg", "--eval_every=1")
    assert [row["rank/collapsed"] for row in rows(run)] == [0, 1, 1]
    assert capsys.readouterr().out.count("Warning, round 1:") == 1


def test_a_histogram_of_values_that_differ_only_by_rounding(data):
    class Even(Measure):
        def measure(self, snapshot):
            snapshot.log_histogram("even", torch.tensor([0.3, 0.1 + 0.2], dtype=torch.float64))
            return {"even": 1.0}

    assert fitted(data, rounds=1, callbacks=[Even()]).trainer.callback_metrics["even"] == 1
