"""A switch of class, and the user's own code, never change a run unseen."""

import hashlib
import sys
from pathlib import Path

import pytest
from helpers import identical, rows, saved_weights, summary

from fedssl.cli import main
from fedssl.options.layers import read_arguments
from fedssl.run.idle import remarks_on_flags
from fedssl.run.parsing import parse

MINE = """
import fedssl

class Same(fedssl.SimCLR): pass

class SameKernel(fedssl.KernelInfoNCE): pass

class Margin(fedssl.SimCLR):
    def __init__(self, margin: float = 0.1, **kwargs): super().__init__(**kwargs)

class Colder(fedssl.SimCLR):
    def __init__(self, temperature: float = 0.05, **kwargs): super().__init__(temperature, **kwargs)

class Skew(fedssl.LabelSkew): pass

class Adam(fedssl.FedAdam): pass
"""
QUICK = "--config=configs/cifar10/quick.yaml"


@pytest.fixture(autouse=True)
def mine(isolated):
    Path("mine.py").write_text(MINE)


def configure(*flags):
    return parse(read_arguments(flags))


@pytest.mark.parametrize(
    ("role", "own", "shipped"),
    [
        ("method", "Same", "SimCLR"),
        ("method", "SameKernel", "KernelInfoNCE"),
        ("partition", "Skew", "LabelSkew"),
        ("server", "Adam", "FedAdam"),
    ],
)
def test_an_empty_subclass_has_the_settings_of_its_parent(role, own, shipped):
    first = [QUICK, "--config=alpha.yaml"]
    Path("alpha.yaml").write_text("partition: {alpha: 3}")
    theirs = configure(*first, f"--{role}={shipped}").values()
    assert configure(*first, f"--{role}=mine.{own}").values() == theirs | {role: f"mine.{own}"}


def test_going_back_to_the_parent_or_a_sibling_drops_only_what_was_the_subclasss_own():
    Path("c.yaml").write_text("method: {class_path: mine.Margin, margin: 3, temperature: 0.2}")
    for name in ("SimCLR", "mine.Same"):
        config = configure("--config=c.yaml", f"--method={name}")
        assert config["method.temperature"] == 0.2
        assert remarks_on_flags(config) == [
            f"Dropped --method.margin 3, which was for Margin: {name} has no such option."
        ]


def test_whatever_a_switch_drops_is_printed(train, capsys):
    Path("c.yaml").write_text("method: {temperature: 0.2}")
    train("--config=c.yaml", "--method=mine.Colder", "--rounds=1")
    said = "Dropped --method.temperature 0.2, which was for SimCLR: mine.Colder uses 0.05."
    assert said in capsys.readouterr().out
    assert not remarks_on_flags(
        configure("--config=c.yaml", "--method=SogCLR", "--method.temperature=1")
    )


def test_an_empty_subclass_trains_to_the_same_weights(train):
    Path("c.yaml").write_text("method: {temperature: 0.2}")
    same = train("--config=c.yaml", "--method=mine.Same", out="same")
    assert identical(saved_weights(same), saved_weights(train("--config=c.yaml")))


@pytest.mark.slow
def test_a_run_keeps_its_code_and_each_command_says_when_that_differs(train, tiny, capsys):
    Path("paper/parts").mkdir(parents=True)
    Path("paper/method.py").write_text(f"from .parts.constants import WEIGHT\n{MINE}")
    (constants := Path("paper/parts/constants.py")).write_text("WEIGHT = 1\n")
    flags = ["--method=paper.method.Same"]
    first, paused = train(*flags, out="s/0"), train(*flags, "--seed=1", "--stop_after=1", out="s/1")
    files = ["paper/method.py", "paper/parts/constants.py"]
    digests = {file: hashlib.sha256(Path(file).read_bytes()).hexdigest() for file in files}
    assert summary(first)["code"] == digests
    assert main(["compare", "s", "--plot=null"]) == 0
    assert "constants.py" not in capsys.readouterr().out

    constants.write_text("WEIGHT = 2\n")
    assert main(["train", f"--resume={paused}"]) == 0
    assert f"Warning: {constants} changed since this run's round 1" in capsys.readouterr().out
    assert (paused / "code" / constants).read_text() == "WEIGHT = 1\n"
    assert (paused / "code-after-round-1" / constants).read_text() == "WEIGHT = 2\n"
    assert main(["compare", "s", "--plot=null"]) == 0
    said = capsys.readouterr().out
    assert f"2 versions of {constants}" in said
    assert "the code of s/1 changed after its round 1" in said
    Path("sweep.yaml").write_text("method: grid\nparameters: {seed: {values: [0, 1]}}")
    assert main(["sweep", "sweep.yaml", "--out=s", *tiny, *flags]) == 0
    assert (
        f"{constants} changed since 1 of these runs were trained (s/0)" in capsys.readouterr().out
    )
    del sys.modules["paper"], sys.modules["paper.parts"]  # they have no file to be known by


def test_the_summary_has_the_totals_of_a_run_that_was_resumed(train):
    run = train("--stop_after=1", "--rounds=3")
    assert main(["train", f"--resume={run}"]) == 0
    sums = {name: sum(row[name] for row in rows(run)[1:]) for name in rows(run)[1]}
    assert {name: v for name, v in summary(run).items() if name.startswith("total/")} == {
        "total/images": sums["train/images"],
        "total/bytes": sums["comm/bytes_up"] + sums["comm/bytes_down"],
        "total/bytes_up": sums["comm/bytes_up"],
        "total/bytes_down": sums["comm/bytes_down"],
        "total/seconds": pytest.approx(sums["time/round_s"]),
    }
    assert summary(run)["code"] == {}
