"""What each release stored still works. `stored/record.py` made the files with those releases."""

import ast
import copy
import json
import re
import shutil
from importlib import import_module
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import yaml
from helpers import ROOT, summary
from safetensors.torch import load_file
from stored.record import CASES, FLAGS, PAUSED, digest, write_deep_images

import fedssl
from fedssl.cli import main
from fedssl.models.export import read_metadata
from fedssl.models.sealed import save_sealed
from fedssl.options.layers import read_file
from fedssl.storage import RunRecord
from fedssl.storage.migrations.resuming import StoredOptions, upgrade_checkpoint
from fedssl.storage.migrations.run_options import (
    FAULTS,
    FORMAT_VERSION,
    OLD_READING,
    upgrade_for_training,
    upgrade_layer,
    upgrade_options,
)
from fedssl.storage.migrations.splits import ReadingRules, reading_rules_of

STORED = ROOT / "tests/stored"
RUNS = [f"{release}-{case}" for release, cases in PAUSED.items() for case in cases]


def same_weights(release, case):
    # Processors round differently, which three rounds grow to this much.
    return pytest.approx(json.loads((STORED / f"{release}.json").read_text())[case], abs=1e-4)


def copy_of(name):
    write_deep_images()
    return shutil.copytree(STORED / name, Path("old"))


def test_every_name_that_the_docs_showed_is_where_it_was():
    documented = {
        "callbacks": ["LinearProbe", "Measure", "Snapshot"],
        "evaluation": ["embed"],
        "federation.privacy": ["classical_gaussian_sigma", "exact_gaussian_sigma"],
        "losses": ["nt_xent", "kernel_infonce", "spectral"],
        "losses.numerics": ["unit"],
        "public": ["UpdateStep"],
        "testing": ["contract_test"],
        **{f"flower.{name}": ["app"] for name in ("node", "server")},
    }
    for module, names in documented.items():
        assert set(names) <= set(dir(import_module(f"fedssl.{module}")))


@pytest.mark.parametrize("case", CASES)
def test_the_same_seed_gives_the_first_releases_weights(case):
    Path("then.yaml").write_text("method.user_vectors: learned")
    assert main(["train", "--config=then.yaml", *FLAGS, *CASES[case], "--out=run"]) == 0
    assert digest("run") == same_weights("first", case)


@pytest.mark.parametrize("name", ["first-byol", "second-deep"])
@pytest.mark.parametrize(
    "how", ["--resume=old", "--config=old/config.yaml --stop_after=null --out=new"]
)
def test_a_paused_run_or_its_config_reaches_the_weights_that_it_would_have(name, how, capsys):
    old, expected = copy_of(name), same_weights(*name.split("-"))
    assert digest(old) != expected
    assert main(["train", *how.split()]) == 0
    run = Path("new" if "new" in how else "old")
    assert (summary(run)["round"], summary(run)["format_version"]) == (3, FORMAT_VERSION)
    assert digest(run) == expected
    assert "older fedssl" not in capsys.readouterr().out


@pytest.mark.parametrize("name", ["first-deep", "second-wrong"])
def test_a_run_with_faults_goes_on_without_them_and_says_so_once(name, capsys):
    old = copy_of(name)
    assert main(["train", "--resume=old", "--stop_after=2"]) == 0
    (line,) = [line for line in capsys.readouterr().out.splitlines() if "older fedssl" in line]
    assert all(fault in line for fault in ("label head", "few labels", "queue", "read correctly"))
    assert RunRecord(old).config["optimizer"] == "sgd"
    assert 0 < RunRecord(old).config["data.range"][1] < 4000
    assert main(["train", "--resume=old"]) == 0
    assert "older fedssl" not in capsys.readouterr().out
    assert summary(old)["round"] == 3


def test_an_old_reading_is_no_excuse_for_other_images(refused):
    copy_of("first-deep")
    Path("deep").rename("other")
    assert "are not the ones" in refused("--resume=old", "--data.source=other")


@pytest.mark.parametrize(("size", "now"), [(36, 36), (38, 36)])
def test_a_vit_that_missed_the_edge_goes_on_at_a_size_that_fits(size, now):
    stored = {"encoder": "tiny_vit", "data.image_size": size, "data.legacy": False}
    assert upgrade_options(stored)["data.image_size"] == size
    assert upgrade_for_training(stored)["data.image_size"] == now


def test_a_class_gets_no_flag_that_the_second_release_did_not_store():
    stored = {"encoder": "tiny_cnn", "warmup": 0, "method.label_contrast": 1}
    assert upgrade_options(stored)["method.user_vectors"] == "learned"
    assert "method.user_vectors" not in upgrade_options(stored | {"data.legacy": False})


def test_a_config_of_a_later_format_is_refused(train, refused):
    config = train("--stop_after=1") / "config.yaml"
    config.write_text(yaml.safe_dump(yaml.safe_load(config.read_text()) | {"format_version": 99}))
    assert "upgrade fedssl" in refused("--resume=run")


@pytest.mark.parametrize("name", RUNS)
def test_its_encoder_loads_whole(name):
    stored = load_file(STORED / name / "encoder.safetensors")
    torch.testing.assert_close(dict(fedssl.load_encoder(STORED / name).state_dict()), stored)


@pytest.mark.parametrize("version", [1, 2])
def test_an_earlier_classifier_predicts_what_its_tensors_said(version):
    path = STORED / "second-deep/classifier.safetensors"
    tensors, metadata = load_file(path), read_metadata(path, "")
    assert metadata["format_version"] == "1"
    if version == 2:
        lean, width = torch.linspace(0, 0.1, len(tensors["bias"])), tensors["weight"].shape[1]
        tensors |= {"lean": lean, "centre": torch.zeros(width), "whitening": torch.eye(width)}
        tensors["farthest"] = torch.tensor(0.5)
        del metadata["crc32"]
        save_sealed(tensors, path := Path("second.safetensors"), metadata, version)
    model = fedssl.load_classifier(path)
    side = model.encoder.image_size
    images = torch.rand(40, model.encoder.channels, side, side)
    logits = F.normalize(model.encoder(images)) @ tensors["weight"].T + tensors["bias"]
    found = model.predict(images)
    assert torch.equal(found.choices, (logits + tensors.get("lean", 0)).argmax(1))
    torch.testing.assert_close(found.probabilities, logits.softmax(1))
    assert found.unfamiliar.all() == (version == 2)


def test_a_frozen_head_that_left_out_single_images_is_fitted_again(train):
    flags = [f"--encoder={train('--rounds=1', out='start')}", "--lr=0"]
    whole, run = train(*flags, out="whole"), train(*flags, "--stop_after=1")
    checkpoint = torch.load(run / "last.ckpt")
    census = {"groups": {0: 0}, "counts": [[24.0, 24, 24, 0]], "share": 1.0, "with_val": True}
    checkpoint["callbacks"]["FederatedClassifier"] = {"census": census, "frozen": {"loss": 0.0}}
    torch.save(checkpoint, run / "last.ckpt")
    assert main(["train", "--resume=run"]) == 0
    assert "classifier/is_adapted" in summary(run)
    torch.testing.assert_close(*(fedssl.load_classifier(each).weight for each in (run, whole)))


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_the_commands_open_its_folder(name, capsys):
    old = copy_of(name)
    accuracy = f"{100 * summary(old)['probe/accuracy']:.1f}"
    assert main(["compare", "old"]) == 0
    assert accuracy in capsys.readouterr().out
    assert main(["evaluate", "old", "--shots=1"]) == 0
    is_read_alike = name in ("first-byol", "second-deep")
    assert (
        accuracy if is_read_alike else "images or splits have changed"
    ) in capsys.readouterr().out
    assert main(["report", "old"]) == 0
    assert f"{accuracy}%" in (old / "report.html").read_text("utf-8")


def knowledge_of_older_runs(source):
    """Returns the lines that read a format version, or name what only older runs stored."""
    only_stored_once = {FAULTS, OLD_READING, "older_run", "data.legacy", "census"}
    tree, lines = ast.parse(source), set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Load):
            keys = [node.slice]
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", "") in ("get", "pop"):
            keys = node.args[:1]
        else:
            keys = [node.left] if isinstance(node, ast.Compare) else []
        texts = {key.value for key in keys if isinstance(key, ast.Constant)}
        names = {getattr(node, "id", None), getattr(node, "attr", None)}
        if texts & {"format_version", *only_stored_once} or names & {"FAULTS", "OLD_READING"}:
            lines.add(node.lineno)
    words = re.compile(r"older[ _](run|fedssl|release)|(first|earlier) release|first format", re.I)
    return sorted(
        lines | {n for n, line in enumerate(source.splitlines(), 1) if words.search(line)}
    )


@pytest.mark.parametrize(
    "source",
    [
        'crop = stored["format_version"] < 2',
        'crop = metadata.get("format_version") == "1"',
        'is_old = "older_run" in keys',
        "is_old = migrations.OLD_READING in options",
        "size = 32  # as an older run had it",
    ],
)
def test_the_search_for_knowledge_of_older_runs_finds_it(source):
    assert knowledge_of_older_runs(f'header = {{"format_version": 5}}\n{source}') == [2]


def test_only_the_migrations_know_of_older_runs():
    package = ROOT / "fedssl"
    found = {
        path.relative_to(package).as_posix(): lines
        for path in package.rglob("*.py")
        if (lines := knowledge_of_older_runs(path.read_text("utf-8")))
    }
    assert any(name.startswith("storage/migrations/") for name in found)
    # That file refuses a format that is too new, and gives nobody the number.
    assert [name for name in found if "migrations/" not in name] == ["runtime/files.py"]


def test_a_run_of_todays_format_passes_through_the_migrations_unchanged(train):
    run = train("--stop_after=1")
    stored = read_file(run / "config.yaml")
    assert (
        upgrade_layer(stored, for_training=True) | {"format_version": str(FORMAT_VERSION)} == stored
    )
    assert reading_rules_of(str(run)) == ReadingRules()
    assert StoredOptions(stored).warnings(has_other_images=False) == []
    checkpoint = torch.load(run / "last.ckpt")
    upgrade_checkpoint(upgraded := copy.deepcopy(checkpoint), run / "last.ckpt")
    assert upgraded["config"].pop("format_version") == FORMAT_VERSION
    assert str(upgraded) == str(checkpoint)


def test_a_summary_without_a_list_of_idle_flags_is_grouped_as_before(train):
    for seed, fault in enumerate(["noisy", "scaled"]):
        flags = ["--rounds=1", f"--seed={seed}", "--faulty=0", f"--fault={fault}"]
        run = train(*flags, "--classifier.enabled=false", out=f"runs/{seed}")
        stored = summary(run)
        del stored["without_effect"]
        (run / "summary.json").write_text(json.dumps(stored))
    assert [row["runs"] for row in fedssl.compare("runs", plot=None)] == [2]
