"""What docs/explanations/verification.md says that the two sums of user verification give away."""

import numpy as np
import pytest
import torch
from scipy.optimize import least_squares

from fedssl.methods.cohort import Recording
from fedssl.models.heads import MomentVerification


def cohort(sites):
    vectors = np.random.default_rng(sites).normal(size=(sites, 64)) + 0.5
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def sums_at_server(vectors, shares):
    """The weighted means of all that sites with these mean embeddings give to `cohort_mean`."""
    verifier, sent = MomentVerification(64, 4, temperature=0.2), []
    verifier.head = torch.nn.Identity()
    for vector in vectors:
        recording = Recording()
        verifier(torch.tensor(vector).repeat(2, 1), recording.mean, 1, False)
        sent.append([value.double().numpy() for value in recording.values.values()])
    first, second = (np.tensordot(shares, values, 1) for values in zip(*sent, strict=True))
    return first, second


def cohorts_with_the_same_sums(vectors, shares):
    """Found from the sums alone, from several starts."""
    sites, (first, second) = len(vectors), sums_at_server(vectors, shares)
    span = np.linalg.eigh(second)[1][:, -sites:]

    def misfit(flat):
        guess = flat.reshape(sites, sites)
        of_second = (shares * guess.T) @ guess - span.T @ second @ span
        return [*shares @ guess - first @ span, *of_second.flat, *(guess**2).sum(axis=1) - 1]

    starts = np.random.default_rng(0).normal(size=(12, sites**2))
    fits = (least_squares(misfit, start, max_nfev=100) for start in starts)
    found = [fit.x.reshape(sites, sites) @ span.T for fit in fits if fit.cost < 1e-13]
    assert found
    return found


def test_three_equal_sites_are_given_away_but_for_their_order():
    vectors = cohort(3)
    cosines = [found @ vectors.T for found in cohorts_with_the_same_sums(vectors, np.ones(3) / 3)]
    assert all(each.max(axis=0) == pytest.approx(1) for each in cosines)
    assert len({tuple(each.argmax(axis=0)) for each in cosines}) > 1


def test_their_sizes_tell_whose_each_vector_is():
    vectors = cohort(3)
    for found in cohorts_with_the_same_sums(vectors, np.array([0.2, 0.3, 0.5])):
        assert found == pytest.approx(vectors, abs=1e-5)


def test_ten_sites_share_their_sums_with_quite_other_cohorts():
    vectors = cohort(10)
    for found in cohorts_with_the_same_sums(vectors, np.ones(10) / 10):
        assert (found @ vectors.T).max() < 0.99


def test_a_known_vector_can_be_tested_against_the_span():
    *inside, outside = cohort(11)
    span = np.linalg.eigh(sums_at_server(inside, np.ones(10) / 10)[1])[1][:, -10:]
    assert np.linalg.norm(inside @ span, axis=1) == pytest.approx(1)
    assert np.linalg.norm(outside @ span) < 0.9
