"""The shipped configs pass the policies that `fedssl deploy` writes."""

from contextlib import contextmanager
from pathlib import Path

import pytest
from grid import FLAGS
from helpers import summary

from fedssl.cli import main
from fedssl.flower.deployable import deployable, terms_of
from fedssl.flower.kit import read_settings
from fedssl.flower.link import Link
from fedssl.flower.policy import Policy
from fedssl.flower.server import serve
from fedssl.flower.terms import Terms
from fedssl.options.layers import read_arguments
from fedssl.run.candidates import candidate_configs


@pytest.mark.parametrize("name", ["sites", "adapt"])
def test_the_default_policy_allows_a_shipped_config_and_its_candidates(name):
    first = deployable(read_arguments([f"--config=configs/{name}.yaml"]))
    for config in [first, *candidate_configs(first, deployable).values()]:
        terms = terms_of(config, config.make("method"), ["a", "b"], 3)
        assert not list(Policy(source="x").objections(terms))


def test_the_settings_that_come_with_a_kit_are_those_that_its_server_sends():
    flags = ["--sites=a,b,c", "--config=configs/sites.yaml", "--data.classes=x,y"]
    assert main(["deploy", "--kit=kit", *flags]) == 0
    config = deployable(read_arguments(["--config=kit/server/config.yaml", "--out=run"]))
    sent = terms_of(config, config.make("method"), ["x", "y"], 3)
    assert sent.settings_hash == Terms.read(Path("kit/sites/a/terms.json")).settings_hash
    assert not list(Policy.of(read_settings(Path("kit/sites/a/site.toml"))).objections(sent))


def test_local_sites_agree_to_the_flags_of_their_operator(sites, monkeypatch):
    @contextmanager
    def in_this_process(kit, names, logs):
        for number, name in enumerate(names):
            settings = read_settings(kit.site(name) / "site.toml")
            sites.nodes[10 - number] = settings
            assert settings["group"] == "none"
        yield

    monkeypatch.setattr("fedssl.flower.local.running", in_this_process)
    monkeypatch.setattr(
        "fedssl.flower.server.serve_at_hub",
        lambda folder, flags, rules, command: serve(flags, Link(sites, rules)),
    )
    flags = [*FLAGS, "--data.source=sites", "--out=run", "--rounds=1", "--participation=1"]
    flags += ["--secure_aggregation=true", "--method.user_verification=1", "--data.group=none"]
    assert main(["deploy", "--local", *flags]) == 0
    assert summary("run")["train/clients"] == 3
