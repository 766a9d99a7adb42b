"""Stragglers, cohorts as shares, budgets in images, faults, and what withstands them."""

from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import (
    SMALL,
    federation,
    fitted,
    identical,
    rows,
    saved_weights,
    state,
    trainer,
    watched,
)
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import fedssl
from fedssl.cli import main
from fedssl.federation import norm
from fedssl.site.stragglers import Stragglers
from fedssl.storage import RunRecord

pytestmark = pytest.mark.usefixtures("unmeasured")

EVERYONE = {"clients_per_round": 4, "server": fedssl.FedAvg(), "local_steps": 1}


class Keeping(fedssl.Average):
    def aggregate(self, round, uploads):
        self.arrived = {update.client: update.delta for update in uploads}
        return {}


@given(count=st.integers(1, 12), trim=st.sampled_from([0, 0.1, 0.2, 0.3, 0.49]))
def test_the_robust_aggregates_are_those_of_numpy_and_scipy(count, trim):
    values = torch.randn(count, 3, 2)
    updates = [
        fedssl.Update(k, {"w": each, "steps": torch.tensor(k)}, weight=1 + k)
        for k, each in enumerate(values)
    ] + [fedssl.Update(count, {"w": torch.zeros(3, 2), "steps": torch.tensor(0)}, weight=0)]
    median, trimmed = (
        a.aggregate(None, updates) for a in (fedssl.Median(), fedssl.TrimmedMean(trim))
    )
    np.testing.assert_allclose(median["w"], np.median(values, axis=0), atol=1e-6)
    np.testing.assert_allclose(trimmed["w"], stats.trim_mean(values.numpy(), trim), atol=1e-6)
    assert median["steps"] == count - 1


def test_a_faulty_client_drags_the_mean_away_and_not_the_median(data):
    def moved(algorithm, **faults):
        module = federation(data, algorithm=algorithm, **EVERYONE, **faults)
        before = state(module.method)
        trainer(1).fit(module)
        return norm({name: t - before[name] for name, t in state(module.method).items()})

    sound, faults = moved(fedssl.Average()), {"faulty": 0.25, "fault_scale": -1000}
    assert moved(fedssl.Average(), **faults) > 100 * sound
    assert moved(fedssl.Median(), **faults) < 2 * sound


@pytest.mark.parametrize("fault", ["scaled", "noisy"])
def test_only_the_faulty_clients_updates_are_spoiled_and_by_that_much(fault, data):
    visits = watched(algorithm := Keeping())
    faults = {"faulty": 0.5, "fault": fault, "fault_scale": 3}
    faulty = fitted(data, rounds=1, algorithm=algorithm, **EVERYONE, **faults).faults[0].clients
    assert len(faulty) == 2
    for visit in visits:
        trained, sent = (
            torch.cat([change.flatten() for change in delta.values()])
            for delta in (visit.update.delta, algorithm.arrived[visit.client])
        )
        if visit.client not in faulty or fault == "scaled":
            assert torch.equal(sent, trained * (3 if visit.client in faulty else 1))
        else:
            assert float((sent - trained).norm() / trained.norm()) == pytest.approx(3, rel=1e-3)
            assert abs(torch.cosine_similarity(sent - trained, trained, dim=0)) < 0.02


def test_a_dropped_update_is_as_if_its_client_had_not_come(data, tmp_path):
    class Without(fedssl.Average):
        def run_round(self, round):
            round.cohort = [c for c in round.cohort if c.id not in dropping.faults[0].clients]
            return super().run_round(round)

    faults = {"faulty": 0.25, "fault": "nonfinite", **EVERYONE}
    with pytest.raises(fedssl.Diverged, match="--drop_nonfinite"):
        fitted(data, **faults)
    method = fedssl.BYOL(**SMALL)
    dropping = fitted(data, method, drop_nonfinite=True, client_folder=tmp_path / "c", **faults)
    absent = fitted(data, fedssl.BYOL(**SMALL), algorithm=Without(), **EVERYONE)
    assert identical(state(dropping.method), state(absent.method))
    logged = dropping.trainer.callback_metrics
    assert (logged["train/dropped"], logged["train/clients"], logged["train/images"]) == (1, 3, 32)
    assert len(list((tmp_path / "c").iterdir())) == 3


def test_a_visit_that_is_dropped_leaves_the_state_of_the_same_rounds_earlier_one(data):
    class Twice(fedssl.Average):
        keeps_state = True

        def run_round(self, round):
            for value in (1.0, torch.nan):
                message = fedssl.Message(extras={"value": torch.tensor(value)})
                round.exchange(round.cohort, lambda _, sent=message: sent, self.echo).collect()

        def echo(self, site):
            site.state = dict(site.received.extras)
            return fedssl.Update(site.client.id, extras=site.state)

    module = fitted(data, rounds=1, algorithm=Twice(), drop_nonfinite=True, **EVERYONE)
    assert [
        module.simulator.stored_state(client).algorithm["value"] for client in module.clients
    ] == [1] * 4


@pytest.mark.parametrize("algorithm", [fedssl.Average, fedssl.baselines.LDAWA, fedssl.Scaffold])
def test_a_round_whose_updates_are_all_dropped_changes_nothing(algorithm, data):
    faults = {"faulty": 1, "fault": "nonfinite", "drop_nonfinite": True}
    module = federation(data, algorithm=algorithm(), **EVERYONE, **faults)
    before = state(module.method)
    trainer(1).fit(module)
    assert identical(state(module.method), before)


def test_stragglers_stop_after_a_uniform_part_of_their_steps():
    stragglers, sizes = Stragglers(0.3, seed=1), [8, 8, 8, 8, 3]
    taken = [
        stragglers.steps_taken(5, round, client) for round in range(60) for client in range(50)
    ]
    counts = Counter(taken)
    assert stats.chisquare([counts[k] for k in range(1, 6)], [225] * 4 + [2100]).pvalue > 0.01
    assert stragglers.images_seen(sizes) == pytest.approx(0.7 * 35 + 0.3 * (8 + 16 + 24 + 32) / 4)


def test_a_straggler_sends_what_its_first_steps_gave(data):
    late, short = watched(first := fedssl.Average()), watched(second := fedssl.Average())
    fitted(data, rounds=1, algorithm=first, local_steps=2, stragglers=1, batch_size=4)
    fitted(data, rounds=1, algorithm=second, local_steps=1, batch_size=4)
    assert [identical(a.end, b.end) for a, b in zip(late, short, strict=True)] == [True, True]


@pytest.mark.parametrize(("share", "clients", "cohort"), [(0.1, 30, 3), (0.01, 4, 1), (1, 12, 12)])
def test_a_cohort_may_be_a_share_of_the_clients(share, clients, cohort, data):
    module = federation(data, partition=fedssl.IID(clients=clients), participation=share)
    assert len(module.sample(SimpleNamespace(done=0))) == cohort


@pytest.mark.parametrize(
    ("flags", "rounds"),
    [
        (["--partition.clients=5", "--participation=0.4"], 3),
        (["--partition.clients=13", "--clients_per_round=2"], 8),
        (["--partition.clients=5", "--participation=0.4", "--centralized"], 3),
    ],
)
def test_a_budget_gives_few_and_many_clients_the_same_images(flags, rounds, train):
    run = RunRecord(train("--image_budget=80", *flags))
    assert (run.summary["round"], run.is_finished) == (rounds, True)
    assert run.summary["total/images"] == pytest.approx(80, abs=2)


def test_a_budget_counts_dropouts_and_stragglers_and_can_be_raised(train):
    flags = ["--local_steps=2", "--stragglers=1", "--dropout=0.5"]  # 8 images a round
    raised, whole = train("--image_budget=16", *flags), train("--image_budget=24", *flags, out="b")
    assert main(["train", f"--resume={raised}", "--image_budget=24"]) == 0
    assert len(rows(raised)) == 1 + 3
    assert identical(saved_weights(raised), saved_weights(whole))


def test_a_run_names_its_faults_and_a_trim_that_trims_nothing(train, capsys):
    flags = ["--algorithm=TrimmedMean", "--participation=1", "--rounds=1"]
    train(*flags, "--faulty=0.25", "--fault=nonfinite", "--drop_nonfinite")
    said = capsys.readouterr().out
    assert "with nonfinite updates: 1 of 4" in said
    assert "it is the plain mean" in said
    assert "Updates that were dropped as not finite: 1" in said
    train(*flags, "--algorithm.trim=0.25", out="trimmed")
    assert "it is the plain mean" not in capsys.readouterr().out


def test_privacy_clips_a_faulty_update_like_any_other(data):
    privacy = fedssl.Privacy(noise_multiplier=0, clip=0.01, seed=0)
    faults = {"faulty": 0.5, "fault_scale": 1e4, "stragglers": 0.5, "local_steps": 2}
    module = federation(data, privacy=privacy, **EVERYONE | faults)
    before = state(module.method)
    trainer(1).fit(module)
    assert 0 < norm({name: t - before[name] for name, t in state(module.method).items()}) <= 0.01


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--participation=10", "--participation must be above 0 and at most 1"),
        ("--stragglers=0.5 --local_steps=1", "raise --local_steps"),
        ("--faulty=0.01", "is none of them"),
        ("--image_budget=3", "fits no round"),
        ("--image_budget=99 --dropout=1", "fits no round"),
        ("--algorithm=TrimmedMean --algorithm.trim=0.5", "--algorithm.trim"),
        ("--algorithm=Median --algorithm.weighting=images", "drop --algorithm.weighting"),
        ("--privacy.noise_multiplier=1 --algorithm=Median", "cannot cover --algorithm Median"),
        ("--privacy.noise_multiplier=1 --drop_nonfinite", "that --drop_nonfinite reads"),
        ("--privacy.noise_multiplier=1 --image_budget=99", "cannot cover --image_budget"),
    ],
)
def test_what_cannot_work_is_refused_by_name(flags, words, tiny, refused):
    assert words in refused(*tiny, *flags.split())
