import json
import math
from pathlib import Path

import pytest
import torch
from grid import deploy
from helpers import blobs, rows, summary, write_classes
from hypothesis import given
from hypothesis import strategies as st
from in_memory import asking, site_of, task_for
from safetensors.numpy import save_file
from scipy.stats import norm

import fedssl
from fedssl.data.images import Target
from fedssl.flower.wire import Payload
from fedssl.heads import private
from fedssl.heads.fitting import fit
from fedssl.heads.private import PrivateSite, noise_std
from fedssl.heads.queries import BadQuery

TASK = task_for(2, epsilon=2.0, sensitivity=0.9)
PRIVATE = ["--classifier.epsilon=8", "--adapter=Frozen", "--data.group=none"]


def private_site(*train, task=TASK, min_sites=1):
    return PrivateSite(site_of(task, {"train": train}), min_sites)


def transcript(site):
    fitted = fit(site.site.task, asking([site], asked := []))
    return fitted, [(query, given) for query, given, _ in asked]


def flat(sums):
    return torch.cat([each.flatten() for each in sums.values()])


def test_all_that_is_asked_spends_the_budget_exactly():
    """By the exact curve of one Gaussian mechanism (Balle and Wang, 2018)."""
    _, asked = transcript(private_site(*blobs(200, 2)))
    mu = math.sqrt(sum(noise_std(query, TASK.settings) ** -2 for query, _ in asked))
    delta = norm.cdf(mu / 2 - 2 / mu) - math.exp(2) * norm.cdf(-mu / 2 - 2 / mu)
    assert delta == pytest.approx(1e-5, rel=1e-3)


@given(st.integers(0, 99), st.integers(1, 9), st.booleans())
def test_no_group_moves_a_sum_by_more_than_the_noise_is_scaled_to(seed, size, has_findings):
    torch.manual_seed(seed)
    features, truths = blobs(60, 2, seed=seed)
    features[:size], truths[:size] = 50 * torch.randn(12), 1
    task = TASK
    if has_findings:
        task = task_for([Target("a"), Target("b")], epsilon=2.0)
        truths = torch.stack([truths, 1 - truths], dim=1).float()
    groups = torch.arange(60).clamp(min=size - 1)
    whole, rest = (private_site(features[k:], truths[k:], groups[k:], task=task) for k in (0, size))
    for query, terms in transcript(whole)[1]:
        (sums, longest), (others, _) = whole.exact(query, terms), rest.exact(query, terms)
        assert (flat(sums) - flat(others)).norm() <= longest + 1e-9


def test_the_noise_suffices_against_a_site_that_knows_its_own_share():
    others = [private_site(*blobs(9, 2, width=200), min_sites=3) for _ in range(2)]
    given = {"centre": torch.zeros(200).double()}
    exact = 2 * others[0].exact("covariance", given)[0]["gram"]
    noise = asking(others)("covariance", given)["gram"] - exact
    assert noise.std().item() == pytest.approx(noise_std("covariance", TASK.settings), rel=0.03)


def test_the_last_bits_of_an_answer_do_not_tell_two_neighbouring_sets_apart():
    """Less the right exact sum, an answer was a float32 times a known factor."""

    def is_float32(noise):
        return ((noise - noise.float()).abs() < 1e-12 * noise.abs()).double().mean()

    features, labels = blobs(50, 2, width=40)
    given = {"centre": torch.zeros(40).double()}
    site, neighbour = private_site(features, labels), private_site(features[1:], labels[1:])
    answer, std = site.answer("covariance", given)["gram"], noise_std("covariance", TASK.settings)
    for exact in (each.exact("covariance", given)[0]["gram"] for each in (site, neighbour)):
        assert max(is_float32(answer - exact), is_float32((answer - exact) / std)) < 0.01
    assert torch.equal(answer, (answer * 2**12).round() / 2**12)


@pytest.mark.parametrize(
    ("query", "given"),
    [
        ("centre", {"sharers": torch.tensor(1e12)}),
        ("covariance", {"centre": torch.full([12], 1e300, dtype=torch.float64)}),
        ("covariance", {"centre": torch.zeros(9, 12)}),
        ("moments", {}),
    ],
)
def test_a_site_refuses_what_its_noise_was_not_sized_for(query, given):
    with pytest.raises(BadQuery):
        private_site(*blobs(9, 2)).answer(query, given)


def test_with_many_labels_it_is_nearly_as_good_as_without_noise():
    (features, labels), test = blobs(5000), blobs(5000, seed=1)
    site = private_site(features, labels, task=task_for(epsilon=8.0))
    plain = fedssl.evaluation.fit_probe(features, labels, 4, 1e-3)
    ours, theirs = (
        (h(test[0]).argmax(1) == test[1]).double().mean() for h in (transcript(site)[0].head, plain)
    )
    assert ours > theirs - 0.03


def test_a_run_spends_it_once_and_only_on_a_frozen_encoder(train, tiny, refused, refused_command):
    for split in ("train", "test"):
        write_classes(Path("own", split), 3, 12)
    flags = PRIVATE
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
    flags = [*PRIVATE, "--data.source=own", "--rounds=9"]
    flags += ["--callbacks+=EarlyStopping", "--callbacks.monitor=round", "--callbacks.patience=1"]
    run = train(*flags, f"--eval_every={eval_every}")
    assert [row["round"] for row in rows(run) if "classifier/accuracy" in row] == [2]
    assert (run / "classifier.safetensors").exists()


def test_who_is_one_patient_must_be_stated(tiny, refused, refused_command):
    assert "give --data.group" in refused(*tiny, *PRIVATE[:2])
    kit = ["deploy", "--kit=kit", "--sites=a,b,c", "--data.image_size=16", "--data.classes=x,y"]
    assert "give --data.group" in refused_command(*kit, *PRIVATE[:2])


def test_an_older_runs_split_does_not_let_a_missing_column_of_patients_pass(tiny, refused):
    write_classes(Path("own"), 2, 12)
    Path("older").mkdir()
    keys = fedssl.ImageData("own", test_fraction=0, val_fraction=0).split_keys
    save_file(keys, "older/split.safetensors", {"format_version": "1"})
    flags = [*PRIVATE[:2], "--data.source=own", "--data.split=older", "--data.group=typo"]
    assert "cannot cover patients by --data.group typo" in refused(*tiny, *flags)


def test_masked_sites_size_their_noise_by_their_masks_and_keep_the_budget(sites, monkeypatch):
    def noting(site, query, given, usual=PrivateSite.answer):
        companies.add(site.min_sites)
        return usual(site, query, given)

    companies = set()
    monkeypatch.setattr(PrivateSite, "answer", noting)
    flags = ["--classifier.enabled=true", "--secure_aggregation=true", "--clients_per_round=3"]
    run = deploy(sites, *flags, *PRIVATE)
    assert {payload.facts["task"] for payload in sites.sent("query.sums")} == set(private.SHARES)
    assert companies == {3}
    assert Path(run, "classifier.safetensors").exists()
    assert "classifier/accuracy" not in summary(run)

    again = next(asked for asked in sites.sent("query.sums") if asked.facts["client"] == 0)
    del again.facts["sealed"]
    reply = sites.workers["sites/site1"].answer("query.sums", again.pack())
    assert "budget has nothing left" in Payload.unpack(reply).facts["refused"]
