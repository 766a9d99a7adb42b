import math
from functools import partial

import oracles
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightly.loss import NegativeCosineSimilarity, NTXentLoss
from oracles import assert_same_loss, contrast, projections, views_of

from fedssl import losses

counts, seeds = st.integers(2, 7), st.integers(0, 10_000)
temperatures = st.floats(0.05, 2)
COLD = {
    "nt_xent": partial(losses.nt_xent, temperature=0.01),
    "laplacian": partial(losses.kernel_infonce, temperature=0.01, gamma=1),
    "root": partial(losses.kernel_infonce, temperature=0.01, gamma=0.5),
    "spectral": losses.spectral,
    "simsiam": lambda z1, z2: losses.simsiam(z1, z2, z1, z2),
    "verification": lambda z1, z2: losses.user_verification(z1, z2, 0, temperature=0.01),
}


@given(counts, seeds, temperatures)
def test_nt_xent_matches_lightly_and_a_loop(count, seed, temperature):
    z = projections(count, seed=seed)
    ours = losses.nt_xent(*z, temperature)
    assert_same_loss(ours, NTXentLoss(temperature)(*z), z)
    assert_same_loss(ours, contrast(views_of(*z), oracles.cosine(temperature)), z)


@given(counts, seeds, temperatures, st.sampled_from([0.5, 1, 1.5, 2]))
def test_kernel_infonce_matches_a_loop(count, seed, temperature, gamma):
    z = projections(count, seed=seed)
    reference = contrast(views_of(*z), oracles.exponential(gamma, temperature))
    assert_same_loss(losses.kernel_infonce(*z, temperature, gamma), reference, z)


def test_the_gaussian_kernel_is_nt_xent_at_half_the_temperature():
    z = projections(9)
    assert_same_loss(losses.kernel_infonce(*z, 0.4, 2), NTXentLoss(0.2)(*z), z)


@pytest.mark.parametrize(("gamma", "expected"), [(2, 0.10426), (1, 0.30353), (0.5, 0.44294)])
def test_kernel_on_orthonormal_images(gamma, expected):
    basis = torch.linalg.qr(torch.randn(16, 4))[0].T
    assert losses.kernel_infonce(basis, basis, 0.5, gamma) == pytest.approx(expected, abs=3e-5)


@pytest.mark.parametrize("name", ["nt_xent", "laplacian", "root"])
def test_collapsed_embeddings_score_the_log_of_the_candidates(name):
    z = torch.randn(1, 128).repeat(5, 1).requires_grad_()
    loss = COLD[name](z, z)
    assert loss.item() == pytest.approx(math.log(9), abs=1e-4)
    assert torch.autograd.grad(loss, z)[0].isfinite().all()


@given(counts, seeds, st.floats(0.3, 10), st.sampled_from([0.1, 1.0]))
def test_spectral_matches_a_loop_inside_and_outside_the_ball(count, seed, mu, scale):
    z = projections(count, seed=seed, scale=scale)
    assert_same_loss(losses.spectral(*z, mu), oracles.spectral(*z, mu), z)


def test_spectral_closed_forms():
    orthogonal, same = 5 * torch.eye(4), 5 * torch.ones(4, 3)
    assert losses.spectral(orthogonal, orthogonal, 3) == pytest.approx(-2)
    assert losses.spectral(same, same, 3) == pytest.approx(3 - 2, abs=1e-5)


@given(counts, seeds)
def test_masks_keep_only_the_allowed_negatives(count, seed):
    z = projections(count, seed=seed)
    mask = torch.rand(count, count, generator=torch.Generator().manual_seed(seed)) < 0.5

    def allowed(i, k):
        return mask[i, k]

    reference = contrast(views_of(*z), oracles.cosine(0.3), allowed)
    assert_same_loss(losses.nt_xent(*z, 0.3, mask), reference, z)
    assert_same_loss(losses.nt_xent(*z, 0.3, mask.repeat(2, 2)), reference, z)
    reference = contrast(views_of(*z), oracles.exponential(1, 0.3), allowed)
    assert_same_loss(losses.kernel_infonce(*z, 0.3, 1, mask), reference, z)
    assert_same_loss(losses.spectral(*z, 2, mask), oracles.spectral(*z, 2, allowed), z)


def test_simsiam_matches_lightly_and_holds_its_targets_fixed():
    (p1, p2), (z1, z2) = projections(5), projections(5, seed=1)
    ours, cosine = losses.simsiam(p1, p2, z1, z2), NegativeCosineSimilarity()
    assert_same_loss(ours, (cosine(p1, z2) + cosine(p2, z1)) / 2, [p1, p2])
    assert torch.autograd.grad(ours, [z1, z2], allow_unused=True) == (None, None)
    assert losses.simsiam(z2, z1, z1, z2).item() == pytest.approx(-1)


def test_user_verification_matches_a_loop_and_moves_only_its_own_vector():
    embeddings, vectors = projections(5)
    cosines = torch.stack([torch.cosine_similarity(e[None], vectors) for e in embeddings]) / 0.2
    reference = (cosines.exp().sum(dim=1).log() - cosines[:, 3]).mean()
    ours = losses.user_verification(embeddings, vectors, 3, 0.2)
    assert_same_loss(ours, reference, [embeddings])
    gradient, unmasked = (torch.autograd.grad(loss, vectors)[0] for loss in (ours, reference))
    torch.testing.assert_close(gradient[3], unmasked[3])
    assert not gradient[[0, 1, 2, 4]].any()


def test_user_verification_closed_forms():
    chance = losses.user_verification(torch.randn(3, 4), torch.ones(7, 4), 2)
    assert chance == pytest.approx(math.log(7))
    simplex = torch.eye(100) - 0.01
    assert losses.user_verification(simplex[:1], simplex, 0) == pytest.approx(3.612, abs=1e-3)


@pytest.mark.parametrize("name", COLD)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_and_autocast_give_the_float32_result(name, dtype):
    z1, z2 = (z.detach().to(dtype) for z in projections(6))
    with torch.autocast("cpu", dtype):
        loss = COLD[name](z1, z2)
    assert loss.dtype == torch.float32
    assert loss == COLD[name](z1.float(), z2.float())


@pytest.mark.parametrize("name", COLD)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("count", [1, 6])
def test_zero_rows_and_lone_images_stay_finite_when_cold(name, dtype, count):
    z1, z2 = (z.detach().to(dtype) for z in projections(count))
    z1[0] = 0
    loss = COLD[name](z1.requires_grad_(), z2.requires_grad_())
    loss.backward()
    assert loss.isfinite()
    assert z1.grad.isfinite().all()
    assert z2.grad.isfinite().all()


def test_views_of_different_shapes_are_refused():
    with pytest.raises(ValueError, match="N x D"):
        losses.nt_xent(torch.randn(4, 3), torch.randn(2, 3))
