import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import blobs
from hypothesis import given
from hypothesis import strategies as st
from in_memory import fit_on, task_for
from scipy.special import softmax
from sklearn.linear_model import Ridge

import fedssl
from fedssl.evaluation.features import Features
from fedssl.heads import self_training, site_images
from fedssl.heads.scoring import metrics_of


def splits_of(labels, unlabelled, seed=0):
    sizes = {"train": labels, "unlabelled": unlabelled, "val": 0, "test": 3000}
    return {
        name: blobs(n, width=24, seed=seed + 100 * k) for k, (name, n) in enumerate(sizes.items())
    }


def fitted(*parts, rounds=3):
    return fit_on(task_for(balanced=False, self_training=rounds, min_classes=1), *parts)


def naive_heads(labelled, labels, unlabelled, rounds):
    """Ridge regression, and the discriminant that it leads to, as functions of the inputs."""
    penalty = self_training._RIDGE_PENALTY * labelled.var(0).sum()
    latest = ridge = Ridge(penalty).fit(labelled, np.eye(4)[labels]).predict
    inputs, scale = np.concatenate([labelled, unlabelled]), self_training._LOGIT_SCALE
    for _ in range(rounds):
        guesses = softmax(latest(unlabelled) * scale, axis=1)
        chances = np.concatenate([np.eye(4)[labels], guesses])
        centres = np.stack([np.average(inputs, 0, own) for own in chances.T])
        gaps = inputs[:, None] - centres
        scatter = np.einsum("nc,nci,ncj->ij", chances, gaps, gaps)
        shrinkage = self_training._SHRINKAGE * inputs.var(0).sum() * np.eye(24)
        precision = np.linalg.inv((scatter + shrinkage) / len(inputs))

        def latest(x, centres=centres, precision=precision):
            gaps = x[:, None] - centres
            return -np.einsum("nci,ij,ncj->nc", gaps, precision, gaps) / 2 / scale

    return ridge, latest


def test_the_head_is_that_of_a_naive_loop():
    def shape(logits):
        """Without what the sharpness and the softmax change."""
        return F.normalize((logits - logits.mean(1, keepdim=True)).flatten(), dim=0)

    head = fitted(splits := splits_of(24, 600)).head
    labelled, unlabelled = (F.normalize(splits[k][0].double()) for k in ("train", "unlabelled"))
    heads = naive_heads(labelled.numpy(), splits["train"][1].numpy(), unlabelled.numpy(), 3)
    ridge, guessed = (torch.from_numpy(each(unlabelled.numpy())) for each in heads)
    blends = [shape(ridge.lerp(guessed, share)) for share in self_training._BLEND_SHARES]
    assert sum(torch.allclose(shape(head(unlabelled)), blend, atol=1e-6) for blend in blends) == 1


@given(st.sampled_from([1, 3, 9, 40]), st.integers(0, 99))
def test_sites_with_one_class_or_no_label_get_the_pooled_head(count, seed):
    splits = splits_of(count, 200, seed)
    parts = [{k: (x[y == site], y[y == site]) for k, (x, y) in splits.items()} for site in range(5)]
    parts[0]["unlabelled"], parts[4]["unlabelled"] = parts[4]["unlabelled"], parts[0]["unlabelled"]
    head, skewed = fitted(splits).head, fitted(*parts).head
    torch.testing.assert_close(skewed, head, rtol=1e-4, atol=1e-4)
    assert set(head(splits["test"][0]).argmax(1).tolist()) <= set(splits["train"][1].tolist())


def test_guesses_make_few_labels_go_further_and_stay_calibrated():
    sets, task = [splits_of(40, 2000, seed) for seed in range(5)], task_for()
    before, after = (
        [metrics_of(fitted(s, rounds=rounds), task) for s in sets] for rounds in (0, 5)
    )
    errors = [np.mean([1 - s["accuracy"] for s in scores]) for scores in (before, after)]
    assert errors[1] < 0.7 * errors[0]
    assert np.mean([scores["calibration_error"] for scores in after]) < 0.05


@pytest.mark.parametrize(("labels", "unlabelled"), [(40, 0), (40, 39), (20 * 24, 2000)])
def test_with_few_images_to_guess_at_or_many_labels_the_head_stays(labels, unlabelled):
    splits = splits_of(labels, unlabelled)
    torch.testing.assert_close(fitted(splits).head, fitted(splits, rounds=0).head)


@pytest.mark.parametrize("seed", range(5))
def test_guesses_at_images_of_other_classes_are_set_aside(seed):
    splits = splits_of(200, 2000, seed)
    strangers = 3 * torch.randn(4, 24)[splits["unlabelled"][1]] + torch.randn(2000, 24)
    splits["unlabelled"] = strangers, splits["unlabelled"][1]
    torch.testing.assert_close(fitted(splits).head, fitted(splits, rounds=0).head)


@pytest.mark.parametrize(("most", "used"), [(100, 59), (58, 30), (10, 10)])
def test_a_large_site_guesses_at_a_bounded_number_of_images(data, monkeypatch, most, used):
    monkeypatch.setattr(site_images, "MAX_UNLABELLED", most)
    catalogue = site_images.Catalogue(data, fedssl.Assignment([np.arange(65)]), limit=6)
    assert len(catalogue.site_images(Features(None, data), [0]).splits["unlabelled"]) == used


@given(st.integers(0, 3000), st.integers(0, 30), st.booleans())
def test_there_are_always_two_images_for_each_sum_of_guesses(images, wanted, has_sites):
    settings = task_for(self_training=wanted, has_sites=has_sites).settings
    sizes = {"train/images": torch.tensor(20), "unlabelled/images": torch.tensor(images)}
    rounds, evens = self_training.plan_self_training(settings, sizes, 10)
    assert 2 * 10 * rounds * (1 + evens) <= images
    assert min(wanted, 5) * (images >= 100) <= rounds <= wanted


def test_a_few_labels_that_are_all_right_make_no_certainty():
    labels = torch.arange(24) % 4
    features = torch.eye(24)[labels] + 0.05 * torch.randn(24, 24)
    head = fitted({"train": (features, labels)}, rounds=0).head
    doubts = 1 - head(features).softmax(1).amax(1)
    assert 0.3 < doubts.sum() < 1
