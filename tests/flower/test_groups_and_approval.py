"""A site decides what its groups are, and may approve the settings of each run."""

from dataclasses import asdict, replace
from pathlib import Path

import pytest
from grid import FLAGS, deploy

import fedssl
from fedssl.flower.deployable import deployable, rehearse
from fedssl.flower.node import Node
from fedssl.flower.policy import Policy
from fedssl.flower.review import review
from fedssl.flower.site_federation import load_site_data
from fedssl.flower.terms import Terms
from fedssl.flower.wire import Payload
from fedssl.options.layers import read_arguments

pytestmark = pytest.mark.usefixtures("sites")


@pytest.fixture
def table(sites):
    """Lists site1's 24 images as 6 patients at 3 clinics, with 2 slides for each patient."""
    rows = [
        f"{file},{n % 2},P{n // 4},S{n // 2},C{n // 8},{n % 12}\n"
        for n, file in enumerate(sorted(Path("sites/site1").rglob("*.png")))
    ]
    Path("table.csv").write_text("file,label,patient,slide,clinic,score\n" + "".join(rows))
    return {"source": "table.csv"}


def terms_of(*flags):
    return rehearse(deployable(read_arguments([*FLAGS, *flags])), ["a", "b", "c"])


def asked(terms, **settings):
    """Returns a site that was asked to count its images, and its refusal if any."""
    node = Node({"source": "sites/site1", "masking": False, **settings})
    reply = node.answer("query.count", Payload({"terms": asdict(terms)}).pack())
    return node, Payload.unpack(reply).facts.get("refused")


@pytest.mark.parametrize(
    "flag", ["--data.group=none", "--data.group=slide", "--data.targets=patient:classes"]
)
def test_a_run_cannot_split_the_groups_that_a_sites_data_shows(table, flag):
    _, refusal = asked(terms_of(flag), **table)
    assert f"{flag.partition('=')[0]} would split groups" in refusal
    assert "patient" not in refusal


@pytest.mark.parametrize(
    "flag",
    ["--seed=0", "--data.group=patient", "--data.group=clinic", "--data.targets=score:number"],
)
def test_a_run_may_keep_or_merge_them(table, flag):
    assert not asked(terms_of(flag, "--data.classes=null"), **table)[1]


def test_groups_in_folders_hold_too_and_a_site_without_groups_takes_none():
    terms = terms_of("--data.group=none")
    assert not asked(terms)[1]
    for file in list(Path("sites/site1").rglob("*.png")):
        (folder := file.parent / f"patient_{file.parent.name}_{int(file.stem) // 2}").mkdir(
            exist_ok=True
        )
        file.rename(folder / file.name)
    assert "would split groups" in asked(terms)[1]


@pytest.mark.parametrize(("own", "count"), [("patient", 6), ("slide", 12), ("none", 24)])
@pytest.mark.parametrize("flag", ["--data.group=none", "--data.group=clinic"])
def test_a_sites_own_group_replaces_the_runs(table, own, count, flag):
    node, refusal = asked(terms_of(flag), group=own, **table)
    data = load_site_data(node.policy, node.config)
    assert not refusal
    assert len({*data.train.groups, *data.val.groups, *data.test.groups}) == count


def test_a_site_that_approves_runs_takes_only_the_settings_that_it_reviewed(sites):
    terms = terms_of()
    Path("terms.json").write_bytes(terms.as_file())
    lines, passes = review(Policy(source="sites/site1", masking=False, approve_runs=True), Path())
    assert not passes
    assert terms.settings_hash in lines[-1]
    for settings in sites.nodes.values():
        settings |= {"approve_runs": True, "approved": [terms.settings_hash]}
    with pytest.raises(fedssl.UsageError, match="settings are not approved"):
        deploy(sites, "--lr=0.5", out="other")
    assert not sites.sent("train")
    deploy(sites, "--stop_after=1")
    deploy(sites, "--resume=deployed")
    assert len(sites.received("train")) == 6


def test_an_approval_covers_the_range_that_the_sites_find_but_no_change_to_a_given_one():
    def passes(approved, terms):
        policy = Policy(
            source="x", masking=False, approve_runs=True, approved=(approved.settings_hash,)
        )
        return not list(policy.objections(terms))

    found, given = terms_of(), terms_of("--data.range=0,4095")
    assert passes(found, given)
    assert not passes(given, replace(given, flags=given.flags | {"data.range": "[0, 9]"}))


def test_the_policy_and_terms_of_an_earlier_kit_open_with_the_strict_defaults():
    Path("terms.json").write_text(
        '{"flags": {}, "bundle": {}, "queries": [], "version": "0", "format_version": 1}'
    )
    assert Terms.read(Path("terms.json")) == Terms({}, {}, [], "0")
    earlier = {"masking": True, "fewest_sites": 3, "queries": ["training"], "approved": []}
    policy = Policy.of({"name": "a", "server": "host:8000", "source": "images", **earlier})
    assert (policy.fewest_for_moments, policy.group, policy.approve_runs) == (10, None, False)
