import json
import math
from pathlib import Path

import pytest
import torch
from grid import deploy
from helpers import asking, blobs, rows, summary, write_classes
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import norm

import fedssl
from fedssl.classifier import private
from fedssl.classifier.fitted import Choices
from fedssl.classifier.private import PrivateAnswerer, deviation, fit_privately

CHOICES = Choices(epsilon=2.0, sensitivity=0.9)


def transcript(site, sharers=1.0):
    def noting(question, given):
        asked.append((question, given))
        return site.answer(question, given | {"sharers": torch.tensor(sharers)})

    asked = []
    return fit_privately(noting, site.choices, site.has_findings), asked


def flat(sums):
    return torch.cat([each.flatten() for each in sums.values()])


def test_all_that_is_asked_spends_the_budget_exactly():
    """By the exact curve of one Gaussian mechanism (Balle and Wang, 2018)."""
    _, asked = transcript(PrivateAnswerer(*blobs(200, 2), torch.arange(200), 2, CHOICES))
    mu = math.sqrt(sum(deviation(question, CHOICES) ** -2 for question, _ in asked))
    delta = norm.cdf(mu / 2 - 2 / mu) - math.exp(2) * norm.cdf(-mu / 2 - 2 / mu)
    assert delta == pytest.approx(1e-5, rel=1e-3)


@given(st.integers(0, 99), st.integers(1, 9), st.booleans())
def test_no_group_moves_a_sum_by_more_than_the_noise_is_scaled_to(seed, size, has_findings):
    torch.manual_seed(seed)
    features, truths = blobs(60, 2, seed=seed)
    features[:size], truths[:size] = 50 * torch.randn(12), 1
    if has_findings:
        truths = torch.stack([truths, 1 - truths], dim=1).float()
    groups = torch.arange(60).clamp(min=size - 1)
    whole, rest = (
        PrivateAnswerer(features[k:], truths[k:], groups[k:], 2, CHOICES) for k in (0, size)
    )
    for question, terms in transcript(whole)[1]:
        (sums, longest), (others, _) = whole.exact(question, terms), rest.exact(question, terms)
        assert (flat(sums) - flat(others)).norm() <= longest + 1e-9


def test_the_shares_of_the_noise_add_up_to_its_scale():
    sites = [PrivateAnswerer(*blobs(9, width=200), torch.arange(9), 4, CHOICES) for _ in range(3)]
    terms = {"centre": torch.zeros(200).double(), "sharers": torch.tensor(3.0)}
    noise = (
        asking(sites)("covariance", terms)["gram"]
        - 3 * sites[0].exact("covariance", terms)[0]["gram"]
    )
    assert noise.std().item() == pytest.approx(deviation("covariance", CHOICES), rel=0.03)


def test_with_many_labels_it_is_nearly_as_good_as_without_noise():
    (features, labels), test = blobs(5000), blobs(5000, seed=1)
    site = PrivateAnswerer(features, labels, torch.arange(5000), 4, Choices(epsilon=8.0))
    plain = fedssl.evaluation.fit_probe(features, labels, 4, 1e-3)
    ours, theirs = (
        (h(test[0]).argmax(1) == test[1]).double().mean() for h in (transcript(site)[0].head, plain)
    )
    assert ours > theirs - 0.03


def test_a_run_spends_it_once_and_only_on_a_frozen_encoder(train, tiny, refused, refused_command):
    for split in ("train", "test"):
        write_classes(Path("own", split), 3, 12)
    flags = ["--classifier.epsilon=8", "--adapter=Frozen"]
    for more in ([], ["--privacy.noise_multiplier=0"]):
        assert "--adapter Frozen" in refused(*tiny, "--classifier.epsilon=8", *more)
    assert "reshuffle" in refused(*tiny, *flags, "--data.test_fraction=0.2")
    run = train(*flags, "--eval_every=1", "--data.source=own")
    assert "may have learned" in refused(*tiny, *flags, "--encoder=run")
    assert "cannot be private" in refused_command("refit", "run", "--out=new")
    assert sum("classifier/accuracy" in row for row in rows(run)) == 1
    assert fedssl.load_classifier(run).centre is not None
    assert not (run / "best").exists()
    assert json.loads((run / "spent.json").read_text())["classifier"]


@pytest.mark.parametrize("eval_every", [1, 50])
def test_a_run_that_a_callback_stops_still_gets_it(train, eval_every):
    for split in ("train", "test"):
        write_classes(Path("own", split), 3, 12)
    flags = ["--classifier.epsilon=8", "--adapter=Frozen", "--data.source=own", "--rounds=9"]
    flags += ["--callbacks+=EarlyStopping", "--callbacks.monitor=round", "--callbacks.patience=1"]
    run = train(*flags, f"--eval_every={eval_every}")
    assert [row["round"] for row in rows(run) if "classifier/accuracy" in row] == [2]
    assert (run / "classifier.safetensors").exists()


def test_masked_sites_send_only_noised_sums_with_noise_for_the_fewest(sites, monkeypatch):
    def noting(site, question, given, usual=PrivateAnswerer.answer):
        sharers.add(float(given["sharers"]))
        return usual(site, question, given)

    sharers = set()
    monkeypatch.setattr(PrivateAnswerer, "answer", noting)
    flags = ["--classifier.enabled=true", "--secure_aggregation=true", "--adapter=Frozen"]
    run = deploy(sites, *flags, "--classifier.epsilon=8", "--clients_per_round=3")
    assert {payload.facts["task"] for payload in sites.sent("query.sums")} == set(private.SHARES)
    assert sharers == {3}
    assert Path(run, "classifier.safetensors").exists()
    assert "classifier/accuracy" not in summary(run)
