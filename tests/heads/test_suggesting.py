import torch
import torch.nn.functional as F
from helpers import blobs
from hypothesis import given
from hypothesis import strategies as st

from fedssl.heads.suggesting import choose_images_to_label


@given(st.integers(0, 99), st.integers(0, 5))
def test_each_pick_is_the_one_that_a_naive_loop_finds_best(seed, known):
    features, doubts = blobs(150 + known, seed=seed)[0], torch.linspace(0, 1, 150)
    points = F.normalize(F.normalize(features) - F.normalize(features[:150]).mean(0))
    similar, taken = (
        (-torch.cdist(points, points[:150]).square()).exp(),
        list(range(150, 150 + known)),
    )
    for pick in choose_images_to_label(
        features[:150], features[150:], doubts, torch.arange(150), 6
    ):
        covers = [similar[[*taken, row]].amax(0) @ (doubts + 0.02) for row in range(150)]
        assert covers[pick] >= max(covers) - 1e-3
        taken.append(pick)


def test_the_picks_are_spread_over_groups():
    features, groups = blobs(200)[0], torch.arange(200).clamp(max=4)
    picks = choose_images_to_label(features, features[:0], None, groups, 8)
    assert len(set(picks)) == 8
    assert set(groups[picks].tolist()) == set(range(5))


def test_images_that_are_picked_anyway_count_as_labelled():
    features, groups = blobs(100)[0], torch.arange(100)
    picks = choose_images_to_label(features, features[:0], None, groups, 6)
    assert choose_images_to_label(features, features[:0], None, groups, 3, picks[:3]) == picks[3:]
    assert len(choose_images_to_label(features[:5], features[:0], None, groups[:5], 9, [0, 1])) == 3
