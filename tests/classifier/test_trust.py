"""Rare classes, thresholds, unfamiliar images and a site's own head."""

from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import blobs, head_of, summary, table, write_classes
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn.linear_model import Ridge
from sklearn.metrics import balanced_accuracy_score, roc_auc_score

import fedssl
from fedssl.classifier import tallies
from fedssl.classifier.fitted import Choices
from fedssl.classifier.head import fit_head
from fedssl.classifier.own_head import own_head
from fedssl.classifier.ridge import PENALTIES
from fedssl.classifier.sums import Answerer
from fedssl.cli import main
from fedssl.models.classifier import Classifier
from fedssl.reporting.verdict import verdict


def rare_tumours(count):
    labels = (torch.arange(count) % 20 == 0).long()
    return torch.randn(count, 8) + 0.6 * labels[:, None] * torch.tensor([1, -1] * 4) + 3, labels


def recall(**choices):
    fitted = fit_head(Answerer({"train": rare_tumours(4000)}, 2).answer, Choices(**choices))
    features, labels = rare_tumours(20_000)
    return (fitted.head(features) + fitted.lean).argmax(1)[labels == 1].double().mean()


def test_a_rare_class_is_found_by_default_and_as_often_as_asked():
    assert recall(balanced=False) < 0.3
    assert recall() > 0.75
    assert 0.92 < recall(sensitivity=0.95) < 0.99


def test_the_balanced_head_is_weighted_ridge_regression():
    features, labels = rare_tumours(200)
    logits = head_of(Answerer({"train": (features, labels)}, 2).answer, balanced=True)(features)
    inputs, weights = (
        F.normalize(features.double()).numpy(),
        (100 / labels.bincount().double())[labels].numpy(),
    )
    variance = np.cov(inputs.T, aweights=weights, ddof=0).trace()
    fits = (Ridge(p * variance).fit(inputs, np.eye(2)[labels], weights) for p in PENALTIES)
    outputs = [fit.predict(inputs) for fit in fits]
    assert sum(np.allclose(logits / logits[0, 0], o / o[0, 0], atol=1e-6) for o in outputs) == 1


@given(st.integers(0, 99))
def test_the_auroc_of_summed_histograms_is_that_of_the_scores(seed):
    rng = np.random.default_rng(seed)
    truths = torch.from_numpy(rng.random((500, 1)) < 0.2).double()
    odds = torch.from_numpy(rng.normal(0, 2, (500, 1))) + 2 * truths
    summed = sum(map(tallies.by_truth, odds.chunk(3), truths.chunk(3)))
    assert tallies.auroc(summed[0]) == pytest.approx(roc_auc_score(truths, odds), abs=0.003)


@pytest.mark.parametrize(("labels", "unlabelled"), [(60, 0), (60, 1000), (2000, 0)])
def test_few_ordinary_images_are_unfamiliar_and_strangers_are(labels, unlabelled):
    def flat(count, seed):
        return F.pad(blobs(count, width=24, seed=seed)[0], (0, 24)), blobs(count, seed=seed)[1]

    site = Answerer({"train": flat(labels, 1), "unlabelled": flat(unlabelled, 2)}, 4)
    fitted = fit_head(site.answer, Choices(self_training=3))
    judge = Classifier(None, fitted.more | fitted.deciding, "abcd").judge
    assert judge(flat(5000, 3)[0]).unfamiliar.double().mean() < 0.05
    assert judge(torch.randn(500, 48)).unfamiliar.double().mean() > 0.95


def test_a_site_keeps_its_own_head_only_where_it_helps():
    def noisy(count, seed, classes=4):
        features, labels = blobs(count, seed=seed)
        return (features + 1.5 * torch.randn_like(features))[labels < classes], labels[
            labels < classes
        ]

    def gain(classes):
        own = {"train": noisy(120, 1, classes), "unlabelled": noisy(1000, 2, classes)}
        pooled = tuple(map(torch.cat, zip(own["train"], noisy(400, 3), strict=True)))
        shared = fit_head(Answerer({"train": pooled}, 4).answer, Choices())
        head = own_head(Answerer(own, 4), shared.head, shared.held_out) or shared.head
        features, labels = noisy(5000, 4, classes)
        ours, theirs = (
            (each(features).argmax(1) == labels).double().mean() for each in (head, shared.head)
        )
        return ours - theirs

    assert gain(classes=2) > 0.08
    assert gain(classes=4) > -0.01


def test_predictions_by_a_sites_head_are_those_of_its_row(train, refused_command):
    for number in (1, 2):
        write_classes(Path(f"sites/s{number}"), classes=number + 1, per_class=30, seed=number)
    run = train("--partition=Natural", "--data.source=sites")
    test = fedssl.ImageData("sites", sites=True).test
    Image.new("RGB", (16, 16), "white").save("sites/s1/white.png")

    def predicted(*flags):
        assert main(["predict", "run", "--data.source=sites", *flags]) == 0
        return {str(Path(row["file"]).resolve()): row for row in table("predictions.csv")}

    def guesses(rows):
        return np.array([int(rows[str(Path(name).resolve())]["label"][-1]) for name in test.names])

    rows = predicted("--probabilities=true")
    assert rows[str(Path("sites/s1/white.png").resolve())]["unfamiliar"] == "true"
    assert all(
        sum(float(r[f"p_class{k}"]) for k in range(3)) == pytest.approx(1, abs=1e-4)
        for r in rows.values()
    )
    balanced = balanced_accuracy_score(test.labels, guesses(rows))
    assert summary(run)["classifier/balanced_accuracy"] == pytest.approx(balanced)
    right = (guesses(predicted("--site=s1")) == test.labels.numpy())[test.sites == 0]
    assert float(table(run / "sites.csv")[0]["own"]) == pytest.approx(right.mean(), abs=1e-5)
    assert "s1" in refused_command("predict", "run", "--data.source=sites", "--site=s3")


def test_the_verdict_names_those_who_lost():
    last = {"sites/joining": 0.05, "sites/joining_low": 0.02, "sites/joining_high": 0.08}
    rows = [
        {"site": "a", "joining": "0.2"},
        {"site": "b", "joining": "-0.1", "joining_high": "-0.02"},
    ]
    first, second, third = verdict(last | {"classifier/is_adapted": 0}, rows)
    assert first.startswith("Joining was worth it: the sites score 5.0 points more")
    assert "frozen encoder" in second
    assert third == "Joining did not pay for b (-10.0 points)."
