"""What a site refuses, and what never leaves it."""

import json
import os
import sys
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

import pytest
from grid import FLAGS, deploy
from helpers import federation, summary

import fedssl
from fedssl.flower import deployable as deployed
from fedssl.flower.allowed_flags import is_never_sent, needing_approval
from fedssl.flower.deployable import config_at_site, deployable, rehearse
from fedssl.flower.node import Node
from fedssl.flower.policy import Policy
from fedssl.flower.review import review
from fedssl.flower.spool import Spool
from fedssl.flower.terms import Terms
from fedssl.flower.wire import Payload
from fedssl.models import Encoder, save_encoder
from fedssl.options.layers import read_arguments
from fedssl.run.roles import ROLES
from fedssl.version import __version__

pytestmark = pytest.mark.usefixtures("sites")
MASKED = ["--secure_aggregation=true", "--clients_per_round=3", "--rounds=1"]
_OWN_CLASS = """
import pathlib, fedssl
pathlib.Path("ran").touch()
class Mine(fedssl.Average): ...
"""


def terms_of(*flags):
    return rehearse(deployable(read_arguments([*FLAGS, *MASKED, *flags])), ["a", "b", "c"])


def refusal(terms, kind="query.count", facts=None, **settings):
    node = Node({"source": "sites/site1", **settings})
    payload = Payload({"terms": asdict(terms), **(facts or {})})
    return Payload.unpack(node.answer(kind, payload.pack())).facts.get("refused")


def test_a_bundle_runs_only_once_its_hash_is_approved():
    terms = terms_of()
    terms = replace(terms, flags=terms.flags | {"algorithm": "theirs.Mine"})
    terms = replace(terms, bundle={"theirs.py": _OWN_CLASS})
    assert terms.bundle_hash in refusal(terms)
    lines, passes = review(Policy(source="sites/site1"), Path())
    assert not passes
    assert terms.bundle_hash in lines[-1]
    assert next(Path("bundles").glob("*/theirs.py")).read_text() == _OWN_CLASS
    changed = replace(terms, bundle={"theirs.py": _OWN_CLASS + "#"})
    assert refusal(changed, approved=[terms.bundle_hash])
    assert not Path("ran").exists()
    assert not refusal(terms, approved=[terms.bundle_hash])
    assert Path("ran").exists()
    assert not refusal(terms_of())
    assert "theirs" not in sys.modules


def test_a_bundle_cannot_write_outside_its_folder():
    with pytest.raises(fedssl.UsageError, match="no Python module"):
        replace(terms_of(), bundle={"../up.py": ""}).unpack_bundle(Path("inside"))


def test_a_class_that_is_installed_at_the_site_needs_approval_too():
    Path("installed.py").write_text(_OWN_CLASS)
    terms = terms_of()
    terms = replace(terms, flags=terms.flags | {"algorithm": "installed.Mine"})
    assert "names the code installed.Mine" in refusal(terms)
    assert not Path("ran").exists()
    assert not refusal(terms, approved=["installed.Mine"])


def test_a_site_runs_no_method_of_the_algorithm_but_its_declared_tasks(data):
    run = federation(data)
    assert [name for name in dir(run.algorithm) if run.query_named(name)] == ["visit"]


def test_a_task_of_ones_own_needs_the_sites_approval():
    terms = Terms({"task": "installed.Mine", "secure_aggregation": "true"}, {}, [], __version__)
    assert "installed.Mine as --task" in next(Policy(source="x").objections(terms))


def test_no_other_flag_of_a_shipped_class_imports_what_it_names():
    Path("installed.py").write_text(_OWN_CLASS)
    sys.path.append(str(Path.cwd()))
    chosen = [{role.flag: name} for role in ROLES.values() for name in role.built_in]
    parts = {part for own in chosen for part in config_at_site(own, {}).sections.values()}
    flags = {(flag, str(part.options[flag].hint)): part for part in parts for flag in part.flags}
    for (flag, _), part in flags.items():
        for text in ("installed.Mine", '{"class_path": "installed.Mine"}'):
            with suppress(fedssl.UsageError):
                part.convert(flag, text)
    assert len(flags) > 100
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    "flags",
    [
        {"callbacks": "installed.Mine"},
        {"data.public_source": "sites/site2"},
        {"encoder": "sites/site2"},
        {"pretrained": "true"},
    ],
)
def test_a_run_cannot_make_a_site_open_a_file_or_fetch_one(flags):
    terms = terms_of()
    assert f"--{next(iter(flags))}" in refusal(replace(terms, flags=terms.flags | flags))


@pytest.mark.parametrize(
    ("flag", "text"),
    [
        ("encoder", "{}"),
        ("encoder", "hf_hub:{}"),
        ("encoder", "https://hf.co/{}"),
        ("encoder", "timm/local-dir:{}"),
        ("encoder", 'timm/resnet18 {"weights": "{}"}'),
        ("algorithm.encoders", '["{}"]'),
        ("resume", "{}"),
        ("method.table", "{}"),
    ],
)
def test_a_path_gets_the_same_refusal_whether_or_not_it_exists(flag, text):
    terms, path = terms_of(), Path("private").absolute()
    terms = replace(terms, flags=terms.flags | {flag: text.replace("{}", str(path))})
    before = refusal(terms)
    save_encoder(Encoder("tiny_cnn"), path)
    assert f"--{flag}" in before
    assert refusal(terms) == before


def test_a_site_can_approve_one_text_for_a_flag():
    flags = {"secure_aggregation": "true", "method.table": "codes.csv", "method.weight": "0.5"}
    terms = Terms(flags, {}, [], __version__)
    assert '"method.table=codes.csv"' in next(Policy(source="x").objections(terms))
    policy = Policy(source="x", approved=("method.table=codes.csv",))
    assert not list(policy.objections(terms))
    assert list(policy.objections(replace(terms, flags=flags | {"method.table": "other.csv"})))


def test_the_defaults_of_every_shipped_class_need_no_approval():
    for chosen in ({role.flag: name} for role in ROLES.values() for name in role.built_in):
        values = config_at_site(chosen, {}).values()
        flags = {f: v if isinstance(v, str) else json.dumps(v) for f, v in values.items()}
        assert all(map(is_never_sent, needing_approval(flags)))


@pytest.mark.parametrize(
    "encoder",
    [
        "hf_hub:timm/resnet18.a1_in1k",
        "https://huggingface.co/facebook/dinov2-small",
        'timm/vit_tiny_patch16_224 {"global_pool": "avg", "depth": 2}',
    ],
)
def test_a_published_encoder_reaches_a_site_under_a_name_that_it_takes(encoder):
    config = deployable(
        read_arguments([*FLAGS, *MASKED, f"--encoder={encoder}", "--data.image_size=112"])
    )
    terms = deployed.terms_of(config, config.make("method"), [], 3)
    assert not list(Policy(source="x").objections(terms))


@pytest.mark.parametrize("kind", ["train", "query.sums"])
def test_a_query_without_masks_is_refused_whatever_the_terms_say(kind):
    assert "without masks" in refusal(terms_of(), kind)


def test_a_refusal_is_one_line_on_both_sides(sites, capsys):
    del sites.nodes[10]["masking"]
    with pytest.raises(fedssl.UsageError, match="only 2 of 3 sites"):
        deploy(sites)
    lines = [line for line in capsys.readouterr().out.splitlines() if "refused" in line]
    reason = "refused, as the run asks for answers without masks; masking = false would allow that"
    assert lines == [f"site10 {reason}.", f"Site site10 {reason}"]


def test_a_site_joins_no_sum_over_fewer_sites_than_it_demands(sites, capsys):
    sites.nodes[10]["fewest_sites"] = 4
    deploy(sites, *MASKED)
    assert "open a sum over 3 sites, and fewest_sites is 4" in capsys.readouterr().out
    assert not sites.received("train")


@pytest.mark.usefixtures("agreed_moments")
def test_a_kind_of_query_is_refused_even_if_the_terms_keep_quiet_about_it(
    sites, monkeypatch, capsys
):
    monkeypatch.setattr("fedssl.flower.deployable.STATISTICS", "training")
    sites.nodes[10]["queries"] = ["training"]
    deploy(sites, "--method.user_verification=1", "--clients_per_round=3", "--rounds=1")
    assert "Site site10 refused, as the run puts statistics queries" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("settings", "named"),
    [({"maskign": False}, "no setting maskign"), ({"fewest_sites": 2}, "fewest_sites must be")],
)
def test_a_mistake_in_the_policy_is_named(settings, named):
    with pytest.raises(fedssl.UsageError, match=named):
        Policy.of({"source": "images", **settings})


def test_no_name_of_a_folder_leaves_a_site(sites):
    Path("sites/site1/class0").rename("sites/site1/Surname")
    run = deploy(sites, *MASKED, "--classifier.enabled=true", "--data.classes=null")
    wire = json.dumps([Payload.unpack(e.content).facts for e in [*sites.messages, *sites.replies]])
    assert "Surname" not in wire
    assert not any(b"Surname" in file.read_bytes() for file in run.iterdir() if file.is_file())
    assert "classifier/accuracy" not in summary(run)


def test_no_reply_is_on_the_disk_in_the_clear():
    spool = Spool()
    spool["site"] = Payload({"loss": "plain words"})
    assert spool["site"].facts == {"loss": "plain words"}
    stored = os.pread(spool._file.fileno(), 10_000, 0)
    assert stored
    assert b"plain words" not in stored


@pytest.mark.parametrize(("whose", "more"), [("client", []), ("cohort", ["statistics"])])
def test_the_terms_announce_statistics_only_for_a_loss_that_asks_for_them(whose, more):
    terms = terms_of("--method=VICReg", f"--method.statistics={whose}")
    assert terms.queries == ["training", *more]
