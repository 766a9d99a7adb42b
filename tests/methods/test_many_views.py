"""More than two views, and smaller ones."""

from itertools import combinations

import oracles
import pytest
import torch
import torch.nn.functional as F
from helpers import SMALL, batch_of, built, federation, fitted, identical, long, state, trainer
from hypothesis import given
from hypothesis import strategies as st

import fedssl
from fedssl import FedAvg, SimCLR, Views, losses
from fedssl.errors import UsageError

TINY = SMALL | {"encoder": "tiny_cnn"}
SEVERAL = SimCLR, fedssl.KernelInfoNCE, fedssl.SpectralCL, fedssl.SimSiam, fedssl.BYOL


def projections(count, images, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(count, images, 8, generator=generator).requires_grad_()


def naive_contrast(views, kernel):
    points = [(n, z / z.norm()) for view in views.double() for n, z in enumerate(view)]
    terms = []
    for i, (image, anchor) in enumerate(points):
        others = [(n, kernel(anchor, z)) for k, (n, z) in enumerate(points) if k != i]
        total = sum(value for _, value in others)
        terms += [-(value / total).log() for n, value in others if n == image]
    return sum(terms) / len(terms)


@given(count=st.integers(2, 4), images=st.integers(1, 3), seed=st.integers(0, 99))
def test_simclr_takes_each_views_positives_from_one_softmax(count, images, seed):
    views = projections(count, images, seed)
    ours = SimCLR(**TINY, temperature=0.3).many_view_objective(views)
    oracles.assert_same_loss(ours, naive_contrast(views, oracles.cosine(0.3)), [views])


@pytest.mark.parametrize("mixture", ["none", "kernel_sum", "loss_sum"])
def test_kernel_infonce_does_the_same_with_its_kernels(mixture):
    method = fedssl.KernelInfoNCE(**TINY, temperature=0.5, mixture=mixture, mixture_weight=0.3)
    views, first, second = projections(3, 3), *(oracles.exponential(g, 0.5) for g in (1, 2))
    expected = {
        "none": naive_contrast(views, first),
        "kernel_sum": naive_contrast(views, lambda a, b: 0.3 * first(a, b) + 0.7 * second(a, b)),
        "loss_sum": 0.3 * naive_contrast(views, first) + 0.7 * naive_contrast(views, second),
    }
    oracles.assert_same_loss(method.many_view_objective(views), expected[mixture], [views])


@pytest.mark.parametrize("statistics", ["client", "cohort"])
def test_spectral_takes_the_mean_over_pairs(statistics):
    views = projections(4, 3)
    expected = sum(oracles.spectral(z1, z2, 6.0) for z1, z2 in combinations(views, 2)) / 6
    method = fedssl.SpectralCL(**TINY, mu=6.0, statistics=statistics)
    oracles.assert_same_loss(method.many_view_objective(views), expected, [views])


def test_in_simsiam_each_view_predicts_each_other_one():
    predictions, views = projections(3, 4), projections(3, 4, seed=1)
    pairs = [(i, k) for i in range(3) for k in range(3) if i != k]
    expected = -sum(F.cosine_similarity(predictions[i], views[k]).mean() for i, k in pairs) / 6
    ours = losses.many_view_simsiam(predictions, views)
    oracles.assert_same_loss(ours, expected, [predictions])
    assert torch.autograd.grad(ours, views, allow_unused=True) == (None,)


@pytest.mark.parametrize("cls", SEVERAL)
def test_with_two_views_it_is_the_usual_objective(cls):
    method, views = built(cls), projections(2, 5)
    method.target_outputs = projections(2, 5, seed=1).flatten(0, 1)
    oracles.assert_same_loss(method.many_view_objective(views), method.objective(*views), [views])


def test_verification_weighs_the_same_with_any_number_of_views():
    method = built(SimCLR, user_verification=1, user_vectors="learned")
    rows, features = torch.arange(4), torch.randn(4, method.encoder.feature_dim)
    batches = {n: fedssl.Batch(torch.empty(n, 4), rows, rows, torch.tensor(1)) for n in (2, 5)}
    terms = [method.extra_terms(features.repeat(n, 1), batch) for n, batch in batches.items()]
    torch.testing.assert_close(*terms)


def test_a_method_follows_the_views_of_whoever_trains_it_now(data):
    method, shapes, batch = built(SimCLR), [], batch_of()
    loss = torch.no_grad()(method.loss)
    alone = loss(batch)
    first = federation(data, method, views=Views(count=4, size=8), local_steps=1)
    assert loss(batch) == alone
    federation(data, method)
    method.encoder.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape))
    trainer(1).fit(first)
    assert set(shapes) == {(4 * 8, 3, 8, 8)}


def test_byol_takes_the_mean_over_pairs():
    method, views, targets = built(fedssl.BYOL), projections(3, 4), projections(3, 4, seed=1)
    method.target_outputs = targets.flatten(0, 1)
    predictions = method.predictor(views.flatten(0, 1)).view_as(views)
    pairs = [(i, k) for i in range(3) for k in range(3) if i != k]
    cosines = [F.cosine_similarity(predictions[i], targets[k]).mean() for i, k in pairs]
    expected = sum(2 - 2 * cosine for cosine in cosines) / 3
    oracles.assert_same_loss(method.many_view_objective(views), expected, [views])


@pytest.mark.parametrize("cls", SEVERAL)
@pytest.mark.parametrize("pooled", [False, *long(True)])
def test_the_encoder_trains_on_that_many_views_of_that_size(data, cls, pooled):
    method, shapes, views = built(cls, encoder="tiny_cnn"), set(), Views(count=3, size=8)
    method.encoder.register_forward_pre_hook(lambda _, inputs: shapes.add(inputs[0].shape))
    before = state(method.encoder)
    if pooled:
        trainer(1).fit(method, fedssl.Pooled(data, views=views, images_per_epoch=8))
    else:
        module = federation(data, method, views=views, local_steps=1)
        shapes.clear()  # of the trial on a made-up batch
        trainer(1).fit(module)
    assert shapes == {(3 * 8, 3, 8, 8)}
    assert not identical(before, state(method.encoder))


def test_naming_two_views_of_the_images_size_changes_nothing(data):
    named, plain = (fitted(data, views=v, local_steps=1) for v in (Views(count=2, size=16), None))
    assert identical(state(named), state(plain))


@pytest.mark.parametrize(
    ("cls", "settings"),
    [(SimCLR, {"user_verification": 2}), (fedssl.SpectralCL, {"statistics": "cohort"})],
)
def test_one_batch_under_masks_gives_the_weights_of_clients_in_turn(data, cls, settings):
    options = {"views": Views(count=3, size=8), "secure_aggregation": True, "server": FedAvg()}
    options |= {"local_steps": 1, "clients_per_round": 3, "batch_size": 4}
    together, apart = (
        fitted(data, cls(**TINY, **settings), one_batch=choice, **options)
        for choice in (True, False)
    )
    assert together.simulator.works
    torch.testing.assert_close(state(together), state(apart), rtol=1e-4, atol=2e-5)


class OwnObjective(SimCLR):
    def objective(self, z1, z2):
        return (z1 - z2).square().mean()


@pytest.mark.parametrize(
    ("method", "views", "words"),
    [
        (OwnObjective(**TINY), Views(count=3), "OwnObjective has no loss for more than two"),
        (fedssl.SogCLR(**TINY), Views(count=3), "drop --views.count"),
        (fedssl.MoCo(**TINY), Views(count=3), "drop --views.count"),
        (SimCLR(**TINY), Views(size=64), "would only enlarge images of 16"),
        (fedssl.MAE(encoder="tiny_vit"), Views(size=8), "drop --views.size"),
        (SimCLR(**TINY | {"encoder": "tiny_vit"}), Views(size=11), "--views.size 11: use 12"),
    ],
)
def test_views_that_would_be_ignored_are_refused(data, method, views, words):
    with pytest.raises(UsageError, match=words):
        federation(data, method, views=views)
