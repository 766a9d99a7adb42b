import doctest
import importlib
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT, blocks, summary
from markdown.extensions.toc import slugify
from sklearn.metrics import pairwise_distances_argmin

import fedssl
from fedssl.cli import main
from fedssl.options.layers import read_arguments
from fedssl.run.parsing import parse
from fedssl.run.roles import ROLES

EXTENDING = ROOT / "docs/guides/extending.md"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_the_python_examples_run(monkeypatch):
    monkeypatch.setattr("lightning.pytorch.accelerators.MPSAccelerator.is_available", lambda: False)
    monkeypatch.setenv("WANDB_MODE", "disabled")
    scope = {}
    for page in ("python", "extending"):
        exec("\n".join(blocks(ROOT / f"docs/guides/{page}.md", "python")), scope)
    assert scope["features"].shape == (500, 256)
    assert summary("runs/mine")["round"] == 3
    assert scope["summary"]["mine/gap"] > 0
    data, encoder = scope["data"], fedssl.load_encoder("runs/mine")
    known, test = (
        F.normalize(encoder(own.pixels / 255).double()).detach().numpy()
        for own in (data.train, data.test)
    )
    labels, groups = data.train.labels.numpy(), data.train.groups
    weights = 1 / np.bincount(groups)[groups]
    means = [np.average(known[labels == k], 0, weights[labels == k]) for k in range(10)]
    expected = (pairwise_distances_argmin(test, means) == data.test.labels.numpy()).mean()
    assert scope["nearest"]["classifier/accuracy"] == pytest.approx(expected, abs=0.003)


def test_the_task_of_the_guide_works_as_a_flag_and_its_file_needs_no_code(train, image_folder):
    (block,) = (own for own in blocks(EXTENDING, "python") if "fedssl.Task" in own)
    Path("mine.py").write_text("import fedssl\n" + block.partition("\n\n\nclassifier =")[0])
    run = train(
        "--task=mine.Prototypes",
        "--task.sharpness=5",
        "--secure_aggregation=true",
        "--clients_per_round=3",
    )
    assert main(["refit", "run", "--out=new", "--task.sharpness=10", "--report=false"]) == 0
    Path("mine.py").unlink()
    weights = [fedssl.load_classifier(each).weight for each in (run, "new")]
    torch.testing.assert_close(2 * weights[0], weights[1], rtol=1e-3, atol=1e-3)
    assert main(["predict", "new", f"--data.source={image_folder}"]) == 0


@pytest.mark.slow
def test_the_readme_shows_the_python_way_in_ten_lines(monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    (example,) = blocks(ROOT / "README.md", "python")
    assert len(example.splitlines()) <= 10
    exec(example, scope := {})
    assert scope["summary"] == summary("runs/mine")
    assert len(scope["features"]) == len(scope["data"].test)


def test_the_example_config_is_valid():
    Path("example.yaml").write_text(*blocks(ROOT / "docs/reference/configs.md", "yaml"))
    config = parse(read_arguments(["--config=example.yaml"]))
    assert config.make("method").gamma == 0.5
    assert config.make_callbacks()[0].patience == 200


def test_the_links_of_the_readme_lead_somewhere():
    """Building the site checks those of every other page."""
    links = re.findall(
        r"\]\((?!https:)([^)#]+)#?([^)]*)\)", (ROOT / "README.md").read_text("utf-8")
    )
    assert links
    for target, anchor in links:
        assert (ROOT / target).exists()
        if anchor:
            headings = re.findall("^#+ (.*)", (ROOT / target).read_text("utf-8"), re.MULTILINE)
            assert anchor in [slugify(heading, "-") for heading in headings]


def test_the_generated_reference_has_every_flag_with_its_help():
    hook = runpy.run_path(ROOT / "docs/hooks/generated_pages.py")
    page = hook["on_page_markdown"]((ROOT / "docs/reference/flags.md").read_text("utf-8"))
    meanings = dict(re.findall(r"^\| `--(\S+)` \| .+? \| (.*?) ?\*\(", page, re.MULTILINE))
    assert [flag for flag, meaning in meanings.items() if not meaning] == []
    for role in ROLES.values():
        for name in role.built_in:
            assert f"### {name}\n" in page
            assert parse([{role.flag: name}]).values().keys() <= meanings.keys()


MODULES_WITH_EXAMPLES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted(ROOT.glob("fedssl/**/*.py"))
    if ">>> " in path.read_text("utf-8")
]


@pytest.mark.parametrize("module", MODULES_WITH_EXAMPLES)
def test_the_examples_in_docstrings_run(module, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    results = doctest.testmod(importlib.import_module(module), optionflags=doctest.ELLIPSIS)
    assert results.attempted > 0
    assert results.failed == 0


@pytest.mark.slow
def test_the_examples_with_ones_own_parts_run(monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    exec("\n".join(blocks(ROOT / "docs/guides/your-own.md", "python")), scope := {})
    assert scope["features"].shape == (200, 32 * 2 * 2)
    encoder = fedssl.load_encoder("runs/ecg", encoder=scope["make_1d"])
    assert encoder.input_shape == (12, 1000)
