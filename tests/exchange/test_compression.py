import math

import numpy as np
import pytest
import torch
from helpers import SMALL, fitted, identical, saved_weights, state, watched
from hypothesis import given
from hypothesis import strategies as st

import fedssl

pytestmark = pytest.mark.usefixtures("unmeasured")

vectors = st.builds(
    lambda length, seed, scale: (
        scale * torch.randn(length, generator=torch.Generator().manual_seed(seed))
    ),
    st.integers(1, 3000),
    st.integers(0, 99),
    st.sampled_from([0.0, 1e-20, 1e-3, 1e6]),
)


def round_trip(compression, vector):
    return compression.decode(compression.encode(vector), len(vector))


@given(vectors)
def test_int8_is_within_half_a_step_of_each_blocks_largest_value(vector):
    for block, back in zip(
        vector.split(1024), round_trip(fedssl.Int8(), vector).split(1024), strict=True
    ):
        assert (back - block).abs().max() <= block.abs().max() / 254 * 1.001


@given(vectors, st.floats(0.001, 1))
def test_topk_keeps_the_largest_values_and_no_other(vector, keep):
    expected = torch.zeros_like(vector)
    largest = np.argsort(-vector.abs().numpy())[: math.ceil(keep * len(vector))]
    expected[largest] = vector[largest]
    atol = float(vector.abs().max()) * 1e-7
    torch.testing.assert_close(
        round_trip(fedssl.TopK(keep), vector), expected, rtol=1e-3, atol=atol
    )


@pytest.mark.parametrize(("compression", "share"), [(fedssl.Int8(), 0.2515), (fedssl.TopK(), 0.05)])
def test_the_bytes_shrink_to_the_promised_share(data, compression, share):
    plain, small = (
        fitted(data, rounds=1, compression=each).trainer.callback_metrics
        for each in (None, compression)
    )
    assert 0.9 * share < small["comm/bytes_up"] / plain["comm/bytes_up"] < share
    assert small["comm/bytes_down"] == plain["comm/bytes_down"]


@pytest.mark.parametrize("compression", [fedssl.Int8(), fedssl.TopK()])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_an_update_that_is_not_finite_stays_so(compression, value):
    code = compression.encode(torch.tensor([1.0] * 2000 + [value]))
    assert not fedssl.Update(0, code).is_finite()


def test_error_feedback_matches_a_naive_loop_and_leaves_buffers_whole(data):
    algorithm, method = fedssl.Average(), fedssl.SimCLR(**SMALL, norm="batch")
    visits = watched(algorithm)
    options = {
        "partition": fedssl.IID(clients=1),
        "clients_per_round": 1,
        "server": fedssl.FedAvg(),
    }
    fitted(data, method, rounds=3, algorithm=algorithm, compression=fedssl.TopK(0.1), **options)
    names = [name for name, _ in method.named_parameters()]

    def flat(weights):
        return torch.cat([weights[name].flatten() for name in names])

    ends, kept = [*(visit.start for visit in visits[1:]), state(method)], 0
    for visit, end in zip(visits, ends, strict=True):
        owed = kept + flat(visit.update.delta)
        sent = torch.where(owed.abs() >= owed.abs().quantile(0.9, interpolation="higher"), owed, 0)
        moved = flat(end) - flat(visit.start)
        assert (moved - sent).norm() < 0.01 * sent.norm()
        kept = owed - moved
        buffers = {name: end[name] for name, _ in method.named_buffers() if name in end}
        torch.testing.assert_close(buffers, {name: visit.end[name] for name in buffers})
    assert buffers


def test_under_privacy_what_was_kept_never_lengthens_an_update_past_the_clip(data):
    privacy = fedssl.Privacy(noise_multiplier=0, clip=0.01, seed=0)
    options = {"partition": fedssl.IID(clients=1), "clients_per_round": 1, "privacy": privacy}
    metrics = fitted(data, rounds=8, compression=fedssl.TopK(), **options).trainer.callback_metrics
    assert 0.009 < metrics["update/norm"] <= 0.01 * (1 + 1e-5)


def test_none_is_no_compression(train):
    undone = train("--compression=TopK", "--compression=none", out="undone")
    assert identical(saved_weights(undone), saved_weights(train()))
