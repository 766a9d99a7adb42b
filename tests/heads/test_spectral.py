"""The spectral map, the choice among blocks, and self-training at sites of different styles."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from in_memory import accuracy, asking, dealt, site_of, task_for
from sklearn.linear_model import Ridge as ScikitRidge

from fedssl.evaluation.fixed_views import fixed_views
from fedssl.heads import spectral
from fedssl.heads.alignment import alignment_shifts
from fedssl.heads.census import Census
from fedssl.heads.examples import Examples
from fedssl.heads.fitting import fit
from fedssl.heads.gate.ledger import Ledgers
from fedssl.heads.queries import BadQuery
from fedssl.heads.ridge import Ridge, left_out_outputs, regression_sums

WIDTH, CLASSES = 64, 4


def images(count, seed, nuisance=3.0):
    """The first 8 features tell the class, and the others are a nuisance that views draw anew."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(count) % CLASSES
    features = torch.randn(count, WIDTH, generator=generator)
    features[:, :8] = 0.5 * features[:, :8] + 2 * torch.eye(8)[labels]
    features[:, 8:] *= nuisance * torch.linspace(0.1, 1, WIDTH - 8)
    return features + 3, labels


def views_of(features):
    """Upright views move only the nuisance, and turned ones lose the class too."""
    views = features[:, None].repeat(1, 2, 1)
    noise = (1000 * features.roll(1, 1)).sin()  # the same each time
    views[:, :, 8:] = 3 + 3 * noise[:, None, 8:]
    views[:, 1, :8] = 3 + 9 * noise[:, :8]
    return views


def sites_of(task, parts, **options):
    sites = [site_of(task, part, name=str(k), **options) for k, part in enumerate(parts)]
    for site in sites:
        own = site.images.features
        site.images = replace(site.images, views=lambda rows, own=own: views_of(own(rows)))
    return sites


def fitted(task, *parts, transcript=None, **options):
    ask = asking(sites_of(task, parts, **options), transcript)
    return fit(task, ask, Census(may_fit_val=False))


def test_the_map_spans_what_gradient_descent_on_the_spectral_loss_finds(monkeypatch):
    monkeypatch.setattr(spectral, "SHRINKAGE", 0)
    mixing, noise = torch.randn(2, 6, 6, dtype=torch.float64)
    shared, apart = mixing @ mixing.T + torch.eye(6), noise @ noise.T + torch.eye(6)
    weight = (0.1 * torch.randn(6, 2, dtype=torch.float64)).requires_grad_()
    optimizer = torch.optim.LBFGS([weight], max_iter=2000, line_search_fn="strong_wolfe")

    def loss():
        """-2 E[z . z+] + E[(z . z-)^2], for views that share one part and differ in the other."""
        optimizer.zero_grad()
        positives, all_pairs = weight.T @ shared @ weight, weight.T @ (shared + apart) @ weight
        (value := -2 * positives.trace() + all_pairs.square().sum()).backward()
        return value

    optimizer.step(loss)
    ours = spectral.spectral_map(shared + apart, apart, 2)
    onto = [each @ each.pinverse() for each in (ours, weight.detach())]
    torch.testing.assert_close(*onto, atol=1e-3, rtol=0)


@given(st.integers(1, 12), st.integers(0, 99))
def test_a_folded_head_and_its_left_out_outputs_are_those_on_the_mapped_features(width, seed):
    features, labels = images(20, seed)
    features, targets = F.normalize(features.double()), F.one_hot(labels).double()
    basis = torch.randn(WIDTH, width, generator=torch.Generator().manual_seed(seed)).double()
    rows, mapped = torch.arange(20), (features @ basis).numpy()
    examples = Examples(features, targets, torch.ones(20).double(), rows, targets, rows)
    ridge = Ridge(regression_sums(examples), basis=basis)
    peer = ScikitRidge(0.3 * mapped.var(0).sum())
    expected = peer.fit(mapped, targets.numpy()).predict(mapped)
    np.testing.assert_allclose(ridge.head(0.3)(features), expected, atol=1e-6)
    (left_out,) = left_out_outputs(examples, ridge.left_out_args(0.3))
    expected = peer.fit(mapped[1:], targets[1:].numpy()).predict(mapped[:1])
    np.testing.assert_allclose(left_out[:1], expected, atol=1e-6)


@pytest.mark.parametrize("is_gated", [False, True])
def test_unlabelled_images_teach_it_what_to_ignore_and_the_labels_choose_the_views(is_gated):
    splits, test = {"train": images(40, 0), "unlabelled": images(900, 1)}, images(2000, 2)
    plain, mapped = (
        fitted(task_for(spectral=is_on, is_gated=is_gated), *dealt(splits, 3), ledgers=ledgers)
        for is_on in (False, True)
        for ledgers in [Ledgers() if is_gated else None]
    )
    assert (mapped.metrics["spectral"], mapped.metrics["turned_views"]) == (1, 0)
    assert 1 - accuracy(mapped, *test) < (1 - accuracy(plain, *test)) / 3


def test_the_sites_sums_give_the_pooled_map():
    splits = {"train": images(20, 0), "unlabelled": images(300, 1)}
    task = task_for(spectral=True, self_training=2)
    heads = fitted(task, splits).head, fitted(task, *dealt(splits, 4)).head
    torch.testing.assert_close(*heads, rtol=1e-4, atol=1e-4)


def test_the_labels_choose_the_block_that_tells_the_classes():
    splits = {"train": images(40, 0, nuisance=0.3)}
    splits["train"][0][:, 32:] += 3 * torch.randn(40, 32)
    head = fitted(task_for(blocks=[3, 7]), splits)
    assert (head.metrics["block"], head.metrics["spectral"]) == (3, 0)
    assert not head.head.weight[:, 32:].any()


def test_views_pass_the_gate_in_whole_intakes_of_as_many_images_as_features():
    def view_grams(count):
        transcript, splits = [], {"train": train, "unlabelled": [p[:count] for p in pool]}
        sites = sites_of(task, dealt(splits, 3), ledgers=ledgers)
        (census := Census(may_fit_val=False)).take(task, ask := asking(sites, transcript))
        return ask("view_moments", census.terms)["view_grams"]

    task, ledgers = task_for(spectral=True, is_gated=True), Ledgers()
    train, pool = images(20, 0), images(3 * WIDTH, 1)
    assert not view_grams(WIDTH - 1).any()
    first = view_grams(WIDTH + 9)
    assert torch.equal(view_grams(2 * WIDTH), first)
    assert (torch.linalg.matrix_rank(view_grams(3 * WIDTH) - first) == WIDTH).all()


def test_a_site_sums_no_views_unless_the_run_has_a_spectral_map():
    (site,) = sites_of(task_for(self_training=1), [{"train": images(8, 0)}])
    with pytest.raises(BadQuery, match="no spectral map"):
        site.answer("view_moments", {})


def test_an_image_has_the_same_views_in_any_company():
    pixels = torch.randint(256, (5, 3, 16, 16), dtype=torch.uint8)
    views = fixed_views(pixels, 8)
    torch.testing.assert_close(fixed_views(pixels[[3, 1]], 8), views[[3, 1]])
    assert views.shape == (5, 2, 3, 8, 8)


@given(st.integers(0, 99))
def test_evening_gives_each_site_the_wanted_shares(seed):
    generator = torch.Generator().manual_seed(seed)
    sites, shares = torch.arange(90) % 3, torch.tensor([0.5, 0.3, 0.2, 0]).double()
    logits = torch.randn(90, 4, generator=generator).double() + 2 * torch.eye(4)[sites]
    shifts = alignment_shifts(logits, torch.ones(90).double(), 7 * sites, shares)
    for site in range(3):
        found = (logits + shifts)[sites == site, :3].softmax(1).mean(0)
        torch.testing.assert_close(found, shares[:3], atol=1e-3, rtol=0)


def styled(count, seed, site):
    """Each site's style looks like one class, more than the class itself does."""
    features, labels = images(count, seed, nuisance=0.3)
    features[:, site] += 9
    features[:, 8:16] += torch.eye(8)[labels] * (site > 0)
    return features, labels


def test_guesses_are_evened_out_where_styles_differ_and_not_where_classes_do():
    def heads(parts):
        return [fitted(task_for(self_training=5, has_sites=has), *parts) for has in (False, True)]

    parts = [{"train": styled(4, k, k), "unlabelled": styled(300, 9 + k, k)} for k in range(4)]
    test = [torch.cat(own) for own in zip(*(styled(400, 20 + k, k) for k in range(4)), strict=True)]
    plain, evened = heads(parts)
    assert accuracy(evened, *test) > accuracy(plain, *test) + 0.1
    splits = {"train": images(24, 0, 1), "unlabelled": images(1200, 1, 1)}
    skewed = [{k: (x[y == c], y[y == c]) for k, (x, y) in splits.items()} for c in range(4)]
    torch.testing.assert_close(*(each.head for each in heads(skewed)))
