"""Rare classes, thresholds, unfamiliar images and a site's own head."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import blobs, summary, table, write_classes
from hypothesis import given
from hypothesis import strategies as st
from in_memory import fit_on, site_of, task_for
from PIL import Image
from scipy.spatial.distance import mahalanobis
from sklearn.linear_model import Ridge
from sklearn.metrics import balanced_accuracy_score, roc_auc_score

import fedssl
from fedssl.cli import main
from fedssl.heads import tallies
from fedssl.heads.familiarity import describe_unfamiliar_share
from fedssl.heads.gate.ledger import Ledgers
from fedssl.heads.own_head import own_head
from fedssl.heads.ridge import PENALTIES
from fedssl.reporting.verdict import verdict


def rare_tumours(count, gap=0.6):
    labels = (torch.arange(count) % 20 == 0).long()
    return torch.randn(count, 8) + gap * labels[:, None] * torch.tensor([1, -1] * 4) + 3, labels


def model_of(splits, classes=2, is_gated=False, **settings):
    task = task_for(classes, is_gated=is_gated, **settings)
    return task.module(None, fit_on(task, splits, ledgers=Ledgers() if is_gated else None))


@pytest.mark.parametrize("is_gated", [False, True])
def test_a_rare_class_is_found_by_default_and_as_often_as_asked(is_gated):
    def rates(**settings):
        model = model_of({"train": rare_tumours(4000)}, is_gated=is_gated, **settings)
        features, labels = rare_tumours(20_000)
        found = model.predict_from_features(features).choices
        return [(found[labels == k] == k).double().mean() for k in (1, 0)]

    assert rates(balanced=False)[0] < 0.3
    assert min(rates()) > 0.75
    assert 0.92 < rates(sensitivity=0.95)[0] < 0.99


@pytest.mark.parametrize("is_gated", [False, True])
@pytest.mark.parametrize("gap", [0, 0.6])
def test_a_rare_classs_probabilities_are_calibrated_to_its_real_share(gap, is_gated):
    model = model_of({"train": rare_tumours(4000, gap)}, is_gated=is_gated)
    features, labels = rare_tumours(20_000, gap)
    chances = model.predict_from_features(features).probabilities[:, 1]
    assert chances.mean().item() == pytest.approx(0.05, abs=0.01)
    likeliest = chances.topk(2000).indices
    assert chances[likeliest].mean().item() == pytest.approx(
        labels[likeliest].sum().item() / 2000, abs=0.05
    )


def test_the_stated_threshold_is_the_probability_from_which_a_class_is_chosen():
    model = model_of({"train": rare_tumours(1000)}, sensitivity=0.9)
    found = model.predict_from_features(rare_tumours(2000)[0])
    assert torch.equal(found.choices == 1, found.probabilities[:, 1] > model.thresholds["c1"])


def test_the_balanced_head_is_weighted_ridge_regression():
    features, labels = rare_tumours(200)
    logits = fit_on(task_for(2), {"train": (features, labels)}).head(features)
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
    summed = sum(map(tallies.histogram_by_truth, odds.chunk(3), truths.chunk(3)))
    assert tallies.auroc(summed[0]) == pytest.approx(roc_auc_score(truths, odds), abs=0.003)


@pytest.mark.parametrize(("labels", "unlabelled"), [(60, 0), (60, 1000), (2000, 0)])
def test_few_ordinary_images_are_unfamiliar_and_strangers_are(labels, unlabelled):
    def flat(count, seed):
        return F.pad(blobs(count, width=24, seed=seed)[0], (0, 24)), blobs(count, seed=seed)[1]

    splits = {"train": flat(labels, 1), "unlabelled": flat(unlabelled, 2)}
    judge = model_of(splits, 4, self_training=3).predict_from_features
    assert judge(flat(5000, 3)[0]).unfamiliar.double().mean() < 0.05
    assert judge(torch.randn(500, 48)).unfamiliar.double().mean() > 0.95


@pytest.mark.parametrize(("patients", "images"), [(18, 1), (60, 1), (40, 6)])
def test_the_file_holds_no_span_of_the_images_and_still_knows_new_patients(patients, images):
    def drawn(count):
        groups = torch.arange(count).repeat_interleave(images)
        looks = torch.randn(count, 300) / torch.arange(1, 301).sqrt() + 0.2
        return looks[groups] + 0.02 * torch.randn(len(groups), 300), groups % 2, groups

    members, others = drawn(patients), drawn(500)[0]
    model = model_of({"train": members})
    # All that stands out of the whitening's flat floor, with the centre and the head.
    scales, axes = torch.linalg.eigh(model.whitening.double())
    kept = axes[:, (scales - scales.median()).abs() > 1e-4 * scales.median()]
    assert kept.shape[1] == patients // 4
    span = torch.linalg.qr(torch.cat([kept.T, model.centre[None], model.weight.detach()]).T).Q
    features = F.normalize(members[0].double())
    assert (features - features @ span @ span.T).norm(dim=1).min() > 0.1
    assert model.predict_from_features(others).unfamiliar.double().mean() < 0.1
    assert model.predict_from_features(torch.randn(500, 300)).unfamiliar.double().mean() > 0.95


def test_a_site_keeps_its_own_head_only_where_it_helps():
    def noisy(count, seed, classes=4):
        features, labels = blobs(count, seed=seed)
        return (features + 1.5 * torch.randn_like(features))[labels < classes], labels[
            labels < classes
        ]

    def gain(classes):
        own = {"train": noisy(120, 1, classes), "unlabelled": noisy(1000, 2, classes)}
        pooled = tuple(map(torch.cat, zip(own["train"], noisy(400, 3), strict=True)))
        shared = fit_on(task := task_for(), {"train": pooled})
        logits = shared.head(torch.cat([features for features, _ in own.values()]))
        chunks = partial(site_of(task, own).chunks, "train", {})
        head = own_head(task, chunks, logits, shared.head, shared.left_out_args) or shared.head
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

    def predicted(*flags):
        assert main(["predict", "run", "--data.source=sites", *flags]) == 0
        return {str(Path(row["file"]).resolve()): row for row in table("predictions.csv")}

    def guesses(rows):
        return np.array([int(rows[str(Path(name).resolve())]["label"][-1]) for name in test.names])

    rows = predicted("--probabilities=true")
    assert all(
        sum(float(r[f"p_class{k}"]) for k in range(3)) == pytest.approx(1, abs=1e-4)
        for r in rows.values()
    )
    balanced = balanced_accuracy_score(test.labels, guesses(rows))
    assert summary(run)["classifier/balanced_accuracy"] == pytest.approx(balanced)
    right = (guesses(predicted("--site=s1")) == test.labels.numpy())[test.sites == 0]
    assert float(table(run / "sites.csv")[0]["own"]) == pytest.approx(right.mean(), abs=1e-5)
    assert "s1" in refused_command("predict", "run", "--data.source=sites", "--site=s3")


def test_predict_marks_blanks_and_noise_as_unfamiliar_and_few_ordinary_images(train, capsys):
    def save(pixels, name):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.astype(np.uint8)).save(name)

    rng = np.random.default_rng(0)
    looks = rng.integers(30, 220, (2, 4, 4, 3)).repeat(4, axis=1).repeat(4, axis=2)
    for number in range(100):
        folder = f"set/class{number % 2}" if number < 60 else "new"
        save(looks[number % 2] + rng.integers(0, 30, (16, 16, 3)), f"{folder}/{number}.png")
    save(np.full((16, 16, 3), 255), "new/white.png")
    save(rng.integers(0, 256, (16, 16, 3)), "new/noise.png")
    assert main(["predict", str(train("--data.source=set")), "--data.source=new"]) == 0
    marks = {Path(row["file"]).stem: row["unfamiliar"] for row in table("predictions.csv")}
    assert (marks.pop("white"), marks.pop("noise")) == ("true", "true")
    assert list(marks.values()).count("true") <= 4
    model, rows = fedssl.load_classifier("run"), table("predictions.csv")
    pixels = np.stack([np.asarray(Image.open(row["file"])) for row in rows]).transpose(0, 3, 1, 2)
    features = torch.nn.functional.normalize(model.encoder(torch.from_numpy(pixels) / 255))
    precision = (model.whitening @ model.whitening.T).numpy() / float(model.farthest)
    for row, own in zip(rows, features.detach().numpy(), strict=True):
        expected = mahalanobis(own, model.centre.numpy(), precision)
        assert float(row["distance"]) == pytest.approx(expected, rel=1e-2)
        assert (float(row["distance"]) > 1) == (row["unfamiliar"] == "true")
    assert "the 2.5% that are expected" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("unfamiliar", "images", "words"),
    [(0, 40, "no more than"), (2, 40, "within chance"), (50, 1000, "2.0 times")],
)
def test_the_share_of_unfamiliar_images_is_weighed_by_their_number(unfamiliar, images, words):
    assert words in describe_unfamiliar_share(unfamiliar, images)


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


def test_the_verdict_of_a_frozen_run_speaks_of_no_training_and_of_no_gain_of_zero():
    last = {"sites/joining": -1e-4, "sites/joining_low": -0.01, "sites/joining_high": 0.01}
    last |= {"sites/alone": 0.8, "sites/untouched": 0.8, "sites/own_gain": 1e-4}
    (line,) = verdict(last, [])
    assert "the sites score the same as with only their own labels" in line
