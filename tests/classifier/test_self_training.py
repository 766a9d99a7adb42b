import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import asking, blobs
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import Ridge

from fedssl.classifier import self_training, sums
from fedssl.classifier.head import fit_head, score_head
from fedssl.classifier.self_training import rows_to_guess, self_trained
from fedssl.classifier.sums import Answerer


def splits_of(labels, unlabelled, seed=0):
    sizes = {"train": labels, "unlabelled": unlabelled, "val": 0, "test": 3000}
    return {
        name: blobs(n, width=24, seed=seed + 100 * k) for k, (name, n) in enumerate(sizes.items())
    }


def together(splits):
    return asking([Answerer(splits, 4)])


def fitted(ask, rounds=3):
    return self_trained(fit_head(ask), ask, rounds)


def naive_heads(labelled, labels, unlabelled, rounds):
    """Ridge regression, and the discriminant that it leads to, as functions of the inputs."""
    penalty = self_training._RIDGE_PENALTIES[0] * labelled.var(0).sum()
    latest = ridge = Ridge(penalty).fit(labelled, np.eye(4)[labels]).predict
    inputs = np.concatenate([labelled, unlabelled])
    for _ in range(rounds):
        classes = np.concatenate([labels, latest(unlabelled).argmax(1)])
        centres = np.stack([inputs[classes == k].mean(0) for k in range(4)])
        residuals = inputs - centres[classes]
        shrinkage = self_training._SHRINKAGE * inputs.var(0).sum() * np.eye(24)
        precision = np.linalg.inv((residuals.T @ residuals + shrinkage) / len(inputs))

        def latest(x, centres=centres, precision=precision):
            gaps = x[:, None] - centres
            distances = np.einsum("nci,ij,ncj->nc", gaps, precision, gaps)
            return -distances / 2 / self_training._SOFTENING

    return ridge, latest


def test_the_head_and_its_held_out_losses_are_those_of_a_naive_loop():
    splits, answers = splits_of(24, 600), {}
    ask = together(splits)

    def noting(question, given):
        answers[question] = ask(question, given)
        return answers[question]

    head = fitted(noting)
    labelled, unlabelled = (F.normalize(splits[k][0].double()) for k in ("train", "unlabelled"))
    labels, folds = splits["train"][1].numpy(), sums._fold_of(labelled).numpy()
    labelled, unlabelled, losses = labelled.numpy(), unlabelled.numpy(), 0

    def blends(heads, inputs):
        ridge, guessed = (each(inputs) for each in heads)
        logits = [(1 - share) * ridge + share * guessed for share in (0, *self_training._SHARES)]
        return torch.tensor(np.stack(logits)).log_softmax(2)

    assert len(set(folds)) == 5
    for is_out in (folds == fold for fold in range(5)):
        heads = naive_heads(labelled[~is_out], labels[~is_out], unlabelled, 3)
        losses -= blends(heads, labelled[is_out])[:, range(is_out.sum()), labels[is_out]].sum(1)
    torch.testing.assert_close(
        answers["held_out"]["losses"][[0, 3, 4, 5, 6], 0], losses, rtol=1e-5, atol=0
    )

    def shape(logits):
        """Without what the sharpness and the softmax change."""
        return F.normalize((logits - logits.mean(1, keepdim=True)).flatten(), dim=0)

    _, *guessed = blends(naive_heads(labelled, labels, unlabelled, 3), unlabelled)
    ours = shape(head(torch.from_numpy(unlabelled)))
    assert sum(torch.allclose(ours, shape(logits)) for logits in guessed) == 1


@given(st.sampled_from([1, 3, 9, 40]), st.integers(0, 99))
def test_sites_with_one_class_or_no_label_get_the_pooled_head(count, seed):
    splits = splits_of(count, 200, seed)
    parts = [{k: (x[y == site], y[y == site]) for k, (x, y) in splits.items()} for site in range(5)]
    parts[0]["unlabelled"], parts[4]["unlabelled"] = parts[4]["unlabelled"], parts[0]["unlabelled"]
    head = fitted(together(splits))
    skewed = fitted(asking([Answerer(part, 4) for part in parts]))
    torch.testing.assert_close(skewed, head, rtol=1e-4, atol=1e-4)
    assert set(head(splits["test"][0]).argmax(1).tolist()) <= set(splits["train"][1].tolist())


def test_guesses_make_few_labels_go_further_and_stay_calibrated():
    asks = [together(splits_of(40, 2000, seed)) for seed in range(5)]
    before, after = ([score_head(fitted(ask, rounds), ask) for ask in asks] for rounds in (0, 5))
    errors = [np.mean([1 - s["accuracy"] for s in scores]) for scores in (before, after)]
    assert errors[1] < 0.7 * errors[0]
    assert np.mean([scores["calibration_error"] for scores in after]) < 0.05


@pytest.mark.parametrize(("labels", "unlabelled"), [(40, 0), (40, 39), (20 * 24, 2000)])
def test_with_few_images_to_guess_at_or_many_labels_the_head_stays(labels, unlabelled):
    head = fit_head(ask := together(splits_of(labels, unlabelled)))
    assert self_trained(head, ask, 3) is head


@pytest.mark.parametrize("seed", range(5))
def test_guesses_at_images_of_other_classes_are_set_aside(seed):
    splits = splits_of(200, 2000, seed)
    strangers = 3 * torch.randn(4, 24)[splits["unlabelled"][1]] + torch.randn(2000, 24)
    head = fit_head(ask := together(splits | {"unlabelled": (strangers, splits["unlabelled"][1])}))
    assert self_trained(head, ask, 3) is head


def test_features_that_sum_to_zero_still_fill_every_fold():
    features = F.normalize(F.layer_norm(blobs(500, width=24)[0].double(), [24]))
    assert sums._fold_of(features).bincount().min() > 70


@pytest.mark.parametrize(
    ("held", "used"), [(0, 0), (10_000, 10_000), (10_001, 5001), (10**6, 10_000)]
)
def test_a_large_site_guesses_at_a_bounded_number_of_images(held, used):
    assert len(rows_to_guess(torch.arange(held))) == used
