"""A config is parsed once and never edited, and all else follows from the options' marks."""

import dataclasses
from pathlib import Path

import pytest
import yaml

from fedssl.flower.allowed_flags import is_never_sent, needing_approval
from fedssl.models import Encoder, save_encoder
from fedssl.options.layers import CLASS_FLAGS, PREFIXES, read_arguments
from fedssl.options.marks import AUTOMATIC, FOR_SITES, NAMES_FILE, NEVER_SENT
from fedssl.run.building import configure, make_run
from fedssl.run.flags import default_options, is_inherited, list_options
from fedssl.run.parsing import parse
from fedssl.run.roles import ROLES


def test_a_config_cannot_be_edited():
    config = parse([{"lr": "0.5", "data.classes": "[a, b]"}])
    with pytest.raises(TypeError):
        config.given["lr"] = 1
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.given = {}
    for classes in (config["data.classes"], config.values()["data.classes"]):
        classes.append("c")
    config.arguments("data")["classes"].append("c")
    assert (config.with_values({"lr": 1})["lr"], config["lr"]) == (1, 0.5)
    assert config["data.classes"] == config.arguments("data")["classes"] == ["a", "b"]


def test_a_run_resolves_a_copy_and_its_stored_config_resolves_to_itself(tiny):
    save_encoder(Encoder("tiny_cnn", image_size=8), "start.safetensors")
    flags = [*tiny, "--encoder=start.safetensors", "--participation=0.75", "--image_budget=150"]
    config = configure(read_arguments(flags))
    before, run = config.values(), make_run(config, measures=[])
    assert config.values() == before
    assert {f: v for f, v in run.config.values().items() if before[f] != v} == {
        "rounds": 3,
        "clients_per_round": 3,
        "precision": "32-true",
        "encoder": str(Path("start.safetensors").absolute()),
        "data.image_size": 8,
        "method.user_temperature": 0.2,
        # The gentler defaults of a trained encoder.
        "lr": 1e-4,
        "optimizer": "adamw",
        "method.head_lr": 1e-3,
        "method.head_warmup": 1,
        "method.frozen_statistics": True,
    }
    run.folder.path.mkdir(parents=True)
    run.folder.write_config(run.config.nested())
    again = make_run(configure(read_arguments([f"--config={run.folder.config}"])), measures=[])
    assert again.config.values() == run.config.values()
    assert yaml.safe_load(run.folder.config.read_text())["data"]["image_size"] == 8


def test_the_quick_reader_of_flags_knows_the_roles_and_prefixes():
    assert set(CLASS_FLAGS) == set(ROLES)
    assert {f.partition(".")[0] for f in default_options() if "." in f} | set(ROLES) == PREFIXES


def test_every_option_has_help_and_says_whether_it_goes_to_sites():
    options = [option for listing in list_options() for option in listing.options]
    assert {option.flag for option in options} > {*default_options(), "method.gamma"}
    assert [option.flag for option in options if not option.help] == []
    assert [o.flag for o in options if not {FOR_SITES, NEVER_SENT} & set(o.marks)] == []
    assert [o.flag for o in options if NAMES_FILE in o.marks and NEVER_SENT not in o.marks] == []
    assert [o.flag for o in options if AUTOMATIC in o.marks and o.default is not None] == []


@pytest.mark.parametrize("flag", ["data.new_switch", "new_switch", "resume", "data.download"])
def test_a_site_takes_no_flag_that_is_not_declared_for_it_even_as_a_number(flag):
    assert list(needing_approval({flag: "1", "data.limit": "9", "data.group": "any/text"})) == [
        flag
    ]
    assert is_never_sent(flag) == ("new" not in flag)


def test_a_refit_keeps_how_the_data_is_read_and_the_head_is_fitted_but_nothing_of_training():
    kept = ["data.source", "data.group", "classifier.balanced", "task", "task.own", "seed"]
    kept += ["secure_aggregation", "secure_bits", "wandb.mode"]
    dropped = [
        "data.classes",
        "data.label_fraction",
        "data.keep",
        "data.proxy",
        "data.public_source",
    ]
    dropped += ["classifier.alone", "lr", "method.own", "partition", "wandb.name", "rounds"]
    assert list(filter(is_inherited, kept + dropped)) == kept
