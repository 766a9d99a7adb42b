import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import top_k_accuracy_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.preprocessing import StandardScaler

from fedssl.evaluation import effective_rank, fit_probe, knn, knn_scores, top_k_accuracy
from fedssl.evaluation.information import negative_hardness
from fedssl.losses.infonce import cosine_logits


def clusters(count, width=20, classes=6):
    """Correlated features of very unequal scale, with a dead and a constant one."""
    labels = torch.arange(count) % classes
    features = (torch.randn(classes, width)[labels] + 2 * torch.randn(count, width)).cumsum(dim=1)
    features *= torch.logspace(-2, 2, width)
    features[:, 0], features[:, 1] = 0, 0.3
    return features, labels


@pytest.mark.parametrize(("count", "l2"), [(600, 1e-1), (600, 1e-3), (600, 1e-5), (12, 1e-2)])
def test_the_probe_reaches_scikit_learns_optimum(count, l2):
    features, labels = clusters(count)
    scaled = StandardScaler().fit_transform(features.double())
    reference = LogisticRegression(C=1 / (l2 * count), tol=1e-10, max_iter=50_000).fit(
        scaled, labels
    )
    ours = fit_probe(features, labels, 6, l2)(features).softmax(dim=1)
    np.testing.assert_allclose(ours, reference.predict_proba(scaled), atol=2e-3)


def test_the_probe_never_predicts_a_class_that_it_has_not_seen():
    features, labels = clusters(60, classes=3)
    assert fit_probe(features, labels, 7, 1e-3)(features).argmax(dim=1).max() == 2


@pytest.mark.parametrize("k", [1, 7, 200])
def test_knn_matches_scikit_learn_across_chunks(k, monkeypatch):
    monkeypatch.setattr(knn, "_CHUNK_PAIRS", 1000)
    bank, queries, labels = torch.randn(150, 8), torch.randn(40, 8), torch.arange(150) % 5
    reference = KNeighborsClassifier(
        min(k, 150), metric="cosine", weights=lambda d: np.exp(-d / 0.1)
    )
    expected = reference.fit(bank, labels).predict_proba(queries)
    np.testing.assert_allclose(knn_scores(queries, bank, labels, 5, k), expected, atol=1e-5)


@pytest.mark.parametrize("k", [1, 5])
def test_accuracy_counts_images_not_classes(k):
    scores, labels = torch.randn(300, 8), torch.randint(30, (300,)).clamp(max=7)
    assert top_k_accuracy(scores, labels, k) == pytest.approx(
        top_k_accuracy_score(labels, scores, k=k)
    )


def test_effective_rank_closed_forms():
    assert effective_rank(torch.diag(torch.tensor([3.0, 1.0]))) == pytest.approx(1.75477, abs=1e-5)
    assert effective_rank(torch.eye(20)[:, :7]) == pytest.approx(7, abs=1e-4)
    assert effective_rank(torch.ones(50, 9)) == pytest.approx(1, abs=1e-3)
    assert effective_rank(torch.zeros(5, 3)) == 0


@given(st.integers(2, 30), st.integers(2, 30), st.floats(-6, 6))
def test_effective_rank_matches_an_svd_at_any_scale_and_rotation(count, width, log_scale):
    z = torch.randn(count, width).double() + 1
    singular = np.linalg.svd(z, compute_uv=False)
    shares = singular / singular.sum() + 1e-7
    turned = 10**log_scale * z @ torch.linalg.qr(torch.randn(width, width).double())[0]
    assert effective_rank(turned) == pytest.approx(np.exp(-(shares * np.log(shares)).sum()))


def test_hardness_matches_a_loop_and_its_limits():
    z1, z2 = torch.randn(2, 5, 4)
    logits = cosine_logits(z1, z2, 0.3)
    shares = [logits[i, [k for k in range(10) if k % 5 != i % 5]].softmax(0) for i in range(10)]
    expected = np.mean([(-(p * p.log()).sum(), p.max()) for p in shares], axis=0)
    assert negative_hardness(logits) == pytest.approx(expected, abs=1e-6)
    assert negative_hardness(logits * 1e-6) == pytest.approx((math.log(8), 1 / 8), abs=1e-5)
    assert negative_hardness(logits * 1e6) == pytest.approx((0, 1), abs=1e-5)
