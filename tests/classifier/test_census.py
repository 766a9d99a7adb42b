"""From the server's side: nothing that it is sent, nor any difference, is one image."""

import pytest
import torch
import torch.nn.functional as F
from helpers import blobs, head_of, summary, write_classes
from hypothesis import given
from hypothesis import strategies as st

import fedssl
from fedssl.classifier.census import Census, WouldIsolate
from fedssl.classifier.sums import Answerer
from fedssl.exchange.series import Series


def likeness(transcript, features):
    """The largest cosine of an image with a sum or a difference, once the mean is taken out."""
    width, features = features.shape[1], F.normalize(features.double())
    sums = torch.cat([answer["sums"].view(-1, width) for answer in transcript if "sums" in answer])
    mean = F.normalize(features.mean(0), dim=0)
    sums, features = (each - (each @ mean).outer(mean) for each in (sums, features))
    differences = (sums[:, None] - sums).flatten(0, 1)
    found = torch.cat([sums, differences])
    return (F.normalize(found[found.norm(dim=1) > 1e-6]) @ F.normalize(features).T).max()


@pytest.mark.parametrize("seed", range(3))
def test_guesses_that_have_nearly_settled_give_away_no_image(seed):
    def noting(question, given):
        transcript.append(site.answer(question, given))
        return transcript[-1]

    def images(count, seed):
        features, labels = blobs(count, width=128, seed=seed)
        return features + 4 * torch.randn_like(features), labels

    torch.manual_seed(seed)
    splits, transcript = {"train": images(40, 1), "unlabelled": images(600, 2)}, []
    site = Answerer(splits, 4)
    head_of(noting, self_training=20)
    assert len(transcript) > 20
    assert likeness(transcript, torch.cat([features for features, _ in splits.values()])) < 0.8


def test_a_class_of_one_label_is_in_no_sum_of_a_run(train, tmp_path, monkeypatch, capsys):
    def noting(series, question, message, usual=Series.sum):
        transcript.append(usual(series, question, message))
        return transcript[-1]

    source, transcript = write_classes(tmp_path / "few", classes=3, per_class=12), []
    for file in sorted((source / "class2").iterdir())[1:]:
        file.unlink()
    monkeypatch.setattr(Series, "sum", noting)
    run = train(
        f"--data.source={source}",
        "--adapter=Frozen",
        "--classifier.balanced=false",
        "--data.val_fraction=0",
    )
    train_set = fedssl.ImageData(source, val_fraction=0).train
    features = F.normalize(fedssl.load_encoder(run)(train_set.pixels / 255).detach().double())
    assert likeness(transcript, features) < 0.8
    others = features[train_set.labels < 2]
    gram = next(answer["gram"] for answer in transcript if "gram" in answer)
    torch.testing.assert_close(gram, others.T @ others, rtol=0, atol=1e-5)
    assert "leaves out 1 labels of class2" in capsys.readouterr().out
    assert summary(run)["classifier/images"]


@given(
    st.lists(st.lists(st.integers(0, 4), min_size=2, max_size=2), min_size=5, max_size=5),
    st.lists(st.sets(st.integers(0, 4), min_size=1), min_size=2, max_size=6),
    st.booleans(),
)
def test_as_sites_come_and_go_no_combination_of_sums_is_under_three_images(held, visits, apart):
    """Each image is a direction of its own, so that a sum shows who is in it."""
    held, census, opened = torch.tensor(held).double(), Census(), []
    owners = torch.arange(10).repeat_interleave(held.flatten().long())

    def ask(question, given):
        groups = given["groups"]
        if question == "census":
            blank = torch.zeros(int(groups.max()) + 1, 2).double()
            return {"counts": blank.index_add(0, groups[present], held[present]), "val": 0}
        sent = [[s for s in present if given["is_open"][groups[s], k]] for k in range(2)]
        for k, sites in enumerate(sent):
            for seen in [[site] for site in sites] if apart else [sites]:
                opened.append(torch.isin(owners, 2 * torch.tensor(seen) + k).double())
        return {}

    for visit in visits:
        present = sorted(visit)
        try:
            census.guarded(ask, 5, present.copy, apart, None)("moments", {})
        except WouldIsolate:
            assert not apart
    # Images that are in the very same sums cannot be told apart by any combination.
    patterns = torch.stack([torch.zeros(len(owners)), *opened]).T
    if patterns.any():
        assert patterns[patterns.any(1)].unique(dim=0, return_counts=True)[1].min() >= 3
