"""An exchange that falls short waits for its sites, and never opens two sums that differ."""

import json
from collections import Counter
from pathlib import Path

import pytest
import torch
from grid import deploy, facts
from helpers import identical, long, rows, saved_weights, summary, write_classes
from safetensors.torch import load_file

import fedssl
from fedssl.flower import link, node, sent_log
from fedssl.flower.wire import Payload

pytestmark = pytest.mark.usefixtures("sites")
MASKED = ["--secure_aggregation=true", "--clients_per_round=null", "--rounds=1"]
USUAL = {"retry": True, "quorum": 0.51}


class Killed(BaseException):
    pass


@pytest.fixture(autouse=True)
def without_pauses(monkeypatch):
    monkeypatch.setattr(link, "_LONGEST_PAUSE", 0)
    monkeypatch.setattr(link, "_SECONDS_BETWEEN_LOOKS", 0.001)


@pytest.fixture
def four_sites(sites):
    write_classes(Path("sites/site3"), classes=2, per_class=7, seed=3)
    sites.start("site3")
    return sites


def losing_each_once(grid, site, kinds):
    """Has the site start again after it has worked on each such message for the first time."""
    seen = set()

    def is_lost(envelope):
        kind, about = envelope.metadata.message_type, facts(envelope)
        key = kind, about.get("round"), about.get("task")
        if grid.site_of(envelope) != site or kind not in kinds or key in seen:
            return False
        seen.add(key)
        grid.start(site)
        return True

    grid.is_lost = is_lost
    return seen


def opened_sums(grid):
    return {tuple(sorted(payload.facts["survivors"])) for payload in grid.sent("query.unmask")}


@pytest.mark.parametrize("more", ["--method=BYOL", *long("--algorithm=Scaffold")])
def test_a_run_that_loses_every_kind_of_reply_ends_as_an_unbroken_one(sites, more, capsys):
    flags = [*MASKED, "--rounds=2", more]
    whole = deploy(sites, *flags, out="whole")
    kinds = ["query.count", "query.keys", "query.share", "train", "query.unmask"]
    lost = losing_each_once(sites, "site1", kinds)
    broken = deploy(sites, *flags, **USUAL)
    assert len(lost) == 1 + 2 * 4
    assert identical(saved_weights(broken), saved_weights(whole))
    assert rows(broken, timed=False) == rows(whole, timed=False)
    assert "Round 2 fell short. It waits for site1" in capsys.readouterr().out


def test_so_does_one_without_masks_which_asks_only_those_that_are_missing(sites):
    flags = ["--clients_per_round=3", "--rounds=1"]
    whole = deploy(sites, *flags, out="whole")
    losing_each_once(sites, "site1", ["train"])
    assert identical(
        saved_weights(deploy(sites, *flags, retry=True, quorum=1)), saved_weights(whole)
    )
    assert len(sites.sent("train")) == 3 + 4


def test_so_does_an_evaluation(sites):
    flags = [*MASKED, "--classifier.enabled=true", "--adapter=Frozen"]
    lost = losing_each_once(sites, "site1", ["query.sums", "query.row"])
    broken = deploy(sites, *flags, **USUAL)
    assert {"census", "admit", "moments", "totals"} <= {task for _, _, task in lost}
    assert len(list(Path("results").glob("*/classifier.safetensors"))) == 1
    sites.is_lost = lambda envelope: False
    whole = deploy(sites, *flags, out="whole")
    torch.testing.assert_close(*(load_file(r / "classifier.safetensors") for r in (broken, whole)))


def test_a_question_that_changes_the_ledgers_is_answered_once(sites, monkeypatch):
    def noting(site, kind, payload, company, question=node.Node.answer_for_head):
        answered.append(payload.facts["task"])
        return question(site, kind, payload, company)

    monkeypatch.setattr(node.Node, "answer_for_head", noting)
    answered, once = [], iter([True])
    sites.is_lost = lambda e: (
        (e.metadata.message_type, facts(e).get("task")) == ("query.sums", "admit")
        and next(once, False)
    )
    flags = [*MASKED, "--classifier.enabled=true", "--adapter=Frozen"]
    assert "classifier/cv_loss" in summary(deploy(sites, *flags, **USUAL))
    asked = [payload.facts["task"] for payload in sites.sent("query.sums")]
    assert (asked.count("admit"), answered.count("admit")) == (3 * 3, 2 * 3)


def test_a_private_round_that_is_tried_again_has_the_same_noise(sites, monkeypatch):
    def noting(masker, tensors, sealed, mask=node.Masker.mask):
        answers[sum(int(t.long().sum()) for t in tensors.values())] += 1
        mask(masker, tensors, sealed)

    answers = Counter()
    monkeypatch.setattr(node.Masker, "mask", noting)
    losing_each_once(sites, "site1", ["query.unmask"])
    run = deploy(sites, *MASKED, "--privacy.noise_multiplier=1", **USUAL)
    assert summary(run)["train/clients"] == 3
    assert list(answers.values()) == [2, 2, 2]


def test_a_sum_that_began_to_open_is_tried_again_only_over_the_same_sites(four_sites):
    """The server could yet get the lost share, and subtract the sum of three from that of four."""
    once = {("train", "site3"), ("query.unmask", "site1")}

    def is_lost(envelope):
        key = envelope.metadata.message_type, four_sites.site_of(envelope)
        return key in once and not once.remove(key)

    four_sites.is_lost = is_lost
    assert summary(deploy(four_sites, *MASKED, **USUAL))["train/clients"] == 3
    assert len(four_sites.sent("query.unmask")) == 6
    assert opened_sums(four_sites) == {("site1", "site10", "site2")}


def killed_while_opening(grid, *flags):
    def kill(envelope):
        if envelope.metadata.message_type == "query.unmask":
            raise Killed

    grid.is_lost = kill
    with pytest.raises(Killed):
        deploy(grid, *MASKED, "--rounds=2", *flags)
    grid.is_lost = lambda envelope: False


def sizes_of_opened_sums(grid):
    return {(p.facts["round"], len(p.facts["survivors"])) for p in grid.sent("query.unmask")}


@pytest.mark.parametrize("is_offline", [True, False])
def test_nor_does_a_resumed_run_open_it_without_a_site_that_is_gone(four_sites, is_offline, capsys):
    killed_while_opening(four_sites)
    if is_offline:
        del four_sites.nodes[100]
    else:
        next(Path("sites/site3").rglob("*.png")).unlink()
    run = deploy(four_sites, "--resume=deployed", sites=4, quorum=0.51, retry=not is_offline)
    assert "Round 1 stays masked, as it was begun with site3." in capsys.readouterr().out
    assert [row["train/clients"] for row in rows(run)[-2:]] == [0, 3]
    assert sizes_of_opened_sums(four_sites) == {(1, 4), (2, 3)}
    four_sites.nodes.clear()
    deploy(four_sites, "--resume=deployed", sites=4)
    assert "All 2 rounds" in capsys.readouterr().out


def test_nor_with_a_site_that_has_come_since(sites):
    killed_while_opening(sites)
    write_classes(Path("sites/site3"), classes=2, per_class=7, seed=3)
    sites.start("site3")
    deploy(sites, "--resume=deployed", **USUAL)
    assert sizes_of_opened_sums(sites) == {(1, 3), (2, 4)}


def test_a_private_round_is_spent_only_once_a_sum_of_it_began_to_open(sites):
    sites.nodes[10]["fewest_sites"] = 4
    for flags in ([*MASKED, "--rounds=2", "--privacy.noise_multiplier=1"], ["--resume=deployed"]):
        with pytest.raises(link.SitesKeepFailing, match="mend what site10 reports"):
            deploy(sites, *flags, **USUAL)
    sites.nodes[10]["fewest_sites"] = 3
    run = deploy(sites, "--resume=deployed", **USUAL)
    assert [row["train/clients"] for row in rows(run)[-2:]] == [3, 3]
    run.rename("refunded")
    killed_while_opening(sites, "--privacy.noise_multiplier=1")
    run = deploy(sites, "--resume=deployed", **USUAL)
    assert [row["train/clients"] for row in rows(run)[-2:]] == [0, 3]


def test_a_sum_short_of_the_quorum_is_never_opened(four_sites):
    four_sites.is_lost = lambda e: (
        (e.metadata.message_type, four_sites.site_of(e)) == ("train", "site3")
    )
    with pytest.raises(fedssl.UsageError, match="or lower quorum"):
        deploy(four_sites, *MASKED, quorum=1)
    assert not opened_sums(four_sites)


def test_a_site_that_stays_away_is_waited_for_until_the_timeout(sites):
    def leaving(envelope):
        if is_lost := (envelope.metadata.message_type, sites.site_of(envelope)) == (
            "train",
            "site1",
        ):
            del sites.nodes[9]
        return is_lost

    sites.is_lost = leaving
    with pytest.raises(fedssl.UsageError, match="bring the sites back, and then resume"):
        deploy(sites, *MASKED, **USUAL, timeout=1)
    assert len(sites.sent("train")) == 3


@pytest.mark.parametrize(("error", "tries"), [(node.Refusal("no"), 1), (MemoryError(), 3)])
def test_a_refusal_is_final_and_an_error_gets_three_tries(sites, monkeypatch, error, tries):
    def failing(site, *arguments, visit=node.Node.visit):
        if site.policy.site == "site1":
            raise error
        return visit(site, *arguments)

    monkeypatch.setattr(node.Node, "visit", failing)
    with pytest.raises(fedssl.UsageError, match="short of its quorum"):
        deploy(sites, *MASKED, **USUAL)
    assert len(sites.sent("train")) == 3 * tries


def test_a_sites_log_names_the_run_and_the_question(sites):
    run = json.loads((deploy(sites, *MASKED) / "sites.json").read_text())["run"]
    lines = (Path.home() / ".cache/fedssl/sent/site1.jsonl").read_text().splitlines()
    entries = [entry for entry in map(json.loads, lines) if entry["round"]]
    assert [(e["run"], e["question"]) for e in entries] == [(f"{run:x}", "visit")] * 4


def test_a_log_is_rotated_and_keeps_its_newest_lines(monkeypatch):
    monkeypatch.setattr(sent_log, "_LARGEST_LOG", 1)
    for round in range(25):
        sent_log.log_sent(Path("sent/a.jsonl"), "train", {"round": round}, Payload({}))
    kept = {file.name: json.loads(file.read_text())["round"] for file in Path("sent").iterdir()}
    assert kept == {"a.jsonl": 24} | {f"a.jsonl.{age}": 24 - age for age in range(1, 21)}
