import torch
import torch.nn.functional as F
from helpers import blobs, summary, table, write_classes
from hypothesis import given
from hypothesis import strategies as st

from fedssl.classifier.suggesting import choose
from fedssl.cli import main


@given(st.integers(0, 99), st.integers(0, 5))
def test_each_pick_is_the_one_that_a_naive_loop_finds_best(seed, known):
    features, doubts = blobs(150 + known, seed=seed)[0], torch.linspace(0, 1, 150)
    points = F.normalize(F.normalize(features) - F.normalize(features[:150]).mean(0))
    similar, taken = (
        (-torch.cdist(points, points[:150]).square()).exp(),
        list(range(150, 150 + known)),
    )
    for pick in choose(features[:150], features[150:], doubts, torch.arange(150), 6):
        covers = [similar[[*taken, row]].amax(0) @ (doubts + 0.02) for row in range(150)]
        assert covers[pick] >= max(covers) - 1e-3
        taken.append(pick)


def test_the_picks_are_spread_over_groups():
    features, groups = blobs(200)[0], torch.arange(200).clamp(max=4)
    picks = choose(features, features[:0], None, groups, 8)
    assert len(set(picks)) == 8
    assert set(groups[picks].tolist()) == set(range(5))


def test_a_refit_takes_a_new_class_and_doubts_a_wrong_label(train, tmp_path):
    train("--rounds=1")
    source = write_classes(tmp_path / "more", classes=4, per_class=40)
    (source / "class0/0.png").rename(source / "class3/wrong.png")
    whole = ["--data.test_fraction=0", "--data.val_fraction=0"]
    assert main(["refit", "run/best", "--data.source=more", "--out=new", *whole]) == 0
    assert summary("new")["classifier/val_images"] == 160 - 18  # the run's test images stay out
    assert any(row["file"].endswith("wrong.png") for row in table("new/doubts.csv")[:5])
