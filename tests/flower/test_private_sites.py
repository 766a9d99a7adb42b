"""The privacy budget of a deployment, and all that stays at a site under it."""

import math
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from grid import Grid, deploy, facts, simulate
from helpers import rows, saved_weights, summary, write_classes

import fedssl
from fedssl.exchange.privacy.account import Account
from fedssl.exchange.steps import secure_sum
from fedssl.flower.wire import Payload

pytestmark = pytest.mark.usefixtures("sites")
PRIVATE = "--privacy.noise_multiplier=1"


def test_with_all_sites_in_each_round_and_no_noise_it_equals_its_simulation(sites):
    flags = ["--privacy.noise_multiplier=0", "--privacy.adaptive", "--privacy.count_noise=0"]
    runs = deploy(sites, *flags, "--participation=1"), simulate(*flags, "--participation=1")
    torch.testing.assert_close(*map(saved_weights, runs), rtol=1e-4, atol=1e-5)


def test_and_with_noise_it_spends_the_same_epsilon(sites):
    flags = [PRIVATE, "--participation=1", "--rounds=1"]
    runs = deploy(sites, *flags), simulate(*flags)
    assert summary(runs[0])["privacy/epsilon"] == summary(runs[1])["privacy/epsilon"] < math.inf


def flat(tensors):
    return torch.cat([tensors[name].flatten().double() for name in sorted(tensors)])


def change_of(*flags, grid):
    """Returns what one round at a rate of 0 does to the weights, which is noise alone."""
    flags = "--rounds=1", "--lr=0", "--participation=1", "--privacy.clip=0.1", *flags
    weights = saved_weights(deploy(grid, *flags))
    start = grid.sent("train")[0].weights
    return flat({name: weights[f"method.{name}"] - t for name, t in start.items()})


@pytest.mark.parametrize(("lost", "shares"), [((), 5), (("site1", "site3"), 3)])
def test_the_sum_that_the_server_opens_has_the_whole_noise_whoever_drops_out(sites, lost, shares):
    for number in (3, 4):
        write_classes(Path(f"sites/site{number}"), classes=2, per_class=7, seed=number)
        sites.start(f"site{number}")
    sites.is_lost = lambda e: e.metadata.message_type == "train" and sites.site_of(e) in lost
    change = change_of("--privacy.noise_multiplier=2", "--secure_aggregation=true", grid=sites)
    # Any two shares are the whole noise, so it also holds against the third site of a sum.
    assert change.std() * 5 == pytest.approx(2 * 0.1 * math.sqrt(shares / 2), rel=0.015)
    assert {t.dtype for t in sites.received("train")[0].weights.values()} == {torch.int16}


@pytest.mark.usefixtures("agreed_moments")
def test_every_sum_is_noised_before_the_server_has_it_and_epsilon_covers_them_all(
    sites, monkeypatch
):
    def noting(replies, add_up=secure_sum.add_up):
        for update, log in add_up(replies):
            opened.append((flat(update.delta), dict(update.extras)))
            yield update, log

    opened = []
    monkeypatch.setattr(secure_sum, "add_up", noting)
    flags = ["--method.user_verification=1", "--privacy.adaptive", "--privacy.count_noise=100"]
    flags += ["--privacy.noise_multiplier=30", "--secure_aggregation=true"]
    of_update = change_of(*flags, grid=sites).std() * 3 / 0.1
    (statistics, _), (update, extras) = opened
    assert min(statistics.std(), update.std()) > 1000  # steps of the grid
    assert abs(extras["double/vote"]) * 2.0**-32 not in (0.5, 1.5)
    told = sites.sent("train")[-1].extras["cohort/means/verification/second"]
    of_statistics = told.std() * 3 / 2**0.5
    whole = (of_update**-2 + of_statistics**-2 + (2 * 100 * 1.5**0.5) ** -2) ** -0.5
    assert whole == pytest.approx(30 * 1.5**0.5, rel=0.015)


@pytest.mark.parametrize("names", [["site1"], ["site1", "site2"]])
def test_without_masks_each_site_adds_all_the_noise_and_no_seed_fixes_it(names):
    flags = ["--privacy.noise_multiplier=2", "--privacy.seed=1", "--clients_per_round=null"]
    change = change_of(*flags, grid=(grid := Grid(*names)))
    assert change.std() == pytest.approx(2 * 0.1 / math.sqrt(len(names)), rel=0.015)
    deploy(grid, *flags, "--rounds=1", "--lr=0", "--privacy.clip=0.1", out="again")
    first, again = (flat(reply.weights) for reply in grid.received("train")[:: len(names)])
    assert abs(np.corrcoef(first, again)[0, 1]) < 0.03
    assert Path("again/spent.json").exists()


def test_a_site_adds_its_share_to_no_smaller_sum_than_the_terms_state(sites, monkeypatch):
    write_classes(Path("sites/site3"), classes=2, per_class=7, seed=3)
    sites.start("site3")
    monkeypatch.setattr(secure_sum.SecureSum, "min_replies", lambda step, asked: 3)
    flags = ["--secure_aggregation=true", "--secure_threshold=1", "--participation=1"]
    with pytest.raises(fedssl.UsageError, match="a share for sums of 4 sites"):
        deploy(sites, PRIVATE, *flags)


def test_the_budget_is_that_of_a_sites_visits_with_no_credit_for_chance(sites):
    run = deploy(sites, PRIVATE, "--rounds=4")
    visits = Counter(payload.facts["client"] for payload in sites.sent("train"))
    assert sorted(visits.values()) == [2, 3, 3]
    # Three Gaussian sums at multiplier 1 are one at 1 / sqrt(3), whose exact cost is known.
    epsilon = summary(run)["privacy/epsilon"]
    assert 0.85 < fedssl.privacy.exact_gaussian_sigma(epsilon, 1e-5) * math.sqrt(3) <= 1


def test_the_noise_of_a_simulation_would_not_do_for_a_deployment():
    secret, watched = (
        Account(fedssl.Privacy(epsilon=8), 10, 50, [], "", False, each) for each in (False, True)
    )
    least = fedssl.privacy.exact_gaussian_sigma(8, 1e-5) * math.sqrt(20)
    assert secret.noise_multiplier(100) < least <= watched.noise_multiplier(100) < 1.1 * least


@pytest.mark.parametrize("masks", [False, True])
@pytest.mark.usefixtures("agreed_moments")
def test_nothing_but_the_clipped_sums_depends_on_a_sites_images(sites, masks):
    flags = ["--method.user_verification=1", "--participation=1", "--rounds=1"]
    run = deploy(sites, PRIVATE, *flags, f"--secure_aggregation={masks}", "--lr=1e30")
    said = {name for reply in sites.replies for name in Payload.unpack(reply.content).facts}
    assert said - {"masking"} == {"name", "version"}
    last = rows(run, timed=False)[-1]
    told = {name for name in last if not name.startswith(("comm/", "privacy/", "server/"))}
    assert told == {"round", "train/clients", "train/images"}
    assert (last["train/clients"], last["train/images"]) == (3, 0)


def test_a_range_that_would_come_from_the_images_is_refused(tiny, refused, capsys):
    (folder := Path("sites/deep")).mkdir()
    for number in range(12):
        tifffile.imwrite(folder / f"{number}.tif", np.arange(256, dtype="u2").reshape(16, 16) * 3)
    with pytest.raises(fedssl.UsageError, match=r"need a --data.range"):
        deploy(grid := Grid("deep"), PRIVATE, "--clients_per_round=1")
    assert "give --data.range" in refused(*tiny, f"--data.source={folder}", PRIVATE)
    deploy(grid, PRIVATE, "--clients_per_round=1", "--data.range=0,4095", "--rounds=1")


def test_a_round_that_a_crash_cut_short_is_paid_for_and_not_repeated(sites):
    class Killed(BaseException):
        pass

    def kill(envelope):
        if facts(envelope).get("done") == 1:
            raise Killed

    whole = deploy(sites, PRIVATE, out="whole")
    sites.is_lost = kill
    with pytest.raises(Killed):
        deploy(sites, PRIVATE)
    assert summary("deployed")["round"] == 1
    resumed = deploy(grid := Grid("site1", "site2", "site10"), "--resume=deployed")
    assert {payload.facts["done"] for payload in grid.sent("train")} == {2}
    assert summary(resumed)["privacy/epsilon"] == summary(whole)["privacy/epsilon"]
