"""docs/guides/paper.md, block by block, with two short seeds on a few images."""

import csv
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml
from helpers import ROOT, identical, saved_weights, summary, write_classes

from fedssl.cli import main

BLOCKS = re.findall(
    r"```(\w+)\n(.*?)```", (ROOT / "docs/guides/paper.md").read_text("utf-8"), re.DOTALL
)
LINES = [
    shlex.split(line)
    for language, block in BLOCKS
    if language == "bash"
    for line in block.replace("\\\n", "").splitlines()
]
SHORTER = {
    "tune.yaml": ["--count=2", "--clients_per_round=3"],
    "evaluate": ["--shots=[]"],
    "--finetune": ["--finetune=1"],
    "--personalised": ["--clients=2"],
}


def amend(file, change):
    settings = yaml.safe_load(Path(file).read_text())
    Path(file).write_text(yaml.safe_dump(change(settings), sort_keys=False))


@pytest.fixture(autouse=True)
def files(isolated, image_folder):
    for _, block in BLOCKS:
        if name := re.match(r"[#%] (\w+\.\w+)", block):
            with Path(name[1]).open("a") as file:
                file.write(block)
    short = {"rounds": 2, "data.source": str(image_folder), "accelerator": "cpu", "batch_size": 4}
    narrow = {"method.hidden_dim": 16, "method.projection_dim": 8, "clients_per_round": 2}
    amend("base.yaml", lambda base: base | short | narrow)


@pytest.mark.slow
def test_the_commands_give_a_table_that_compiles_and_a_figure(sweeps_in_process, capsys):
    seeds = {"seed": {"values": [0, 1]}}
    amend("grid.yaml", lambda grid: grid | {"parameters": grid["parameters"] | seeds})
    write_classes(Path("photos"), classes=2, per_class=10)
    (latex,) = [line for line in LINES if line[0] != "fedssl"]
    for line in (line for line in LINES if line is not latex):
        assert main(line[1:] + [f for word in line for f in SHORTER.get(word, ())]) == 0, line
    assert len(sweeps_in_process) == 8 + 2
    printed = capsys.readouterr().out
    assert "One shard a client: With prototypes against SimCLR" in printed
    assert Path("runs/try/code/idea.py").read_text() == Path("idea.py").read_text()
    for file, columns in [("table", 4), ("more", 6)]:
        rows = Path(f"{file}.tex").read_text().partition("\\midrule\n")[2].splitlines()[:-2]
        assert [row.split(" & ")[0] for row in rows] == ["Untrained", "SimCLR", "With prototypes"]
        assert [row.count(r"\pm") for row in rows] == [columns] * 3
        assert b"/Type3" not in Path(f"{file.replace('table', 'figure')}.pdf").read_bytes()
    assert "1%/probe/accuracy" in printed.rpartition("Stored for fedssl compare")[2]
    assert len(list(csv.DictReader(Path("curves.csv").read_text().splitlines()))) == 8 * 2
    if not shutil.which(latex[0]):
        pytest.skip("all else passed, but there is no pdflatex to compile the table")
    log = subprocess.run(latex, capture_output=True, text=True, timeout=120)
    assert log.returncode == 0, log.stdout
    assert "Overfull" not in log.stdout


@pytest.mark.slow
def test_the_prototypes_travel_and_without_them_the_method_is_simclr():
    def run(name, *flags):
        assert main(["train", "--config=base.yaml", f"--out={name}", *flags]) == 0
        return saved_weights(name)

    plain = run("plain", "--method=SimCLR")
    assert identical(run("idle"), plain)
    assert not identical(run("shared", "--algorithm=idea.SharePrototypes"), plain)
    more = {k: summary("shared")[k] - summary("plain")[k] for k in summary("plain") if "comm/" in k}
    assert more == {"comm/bytes_up": 2 * 8 * 4, "comm/bytes_down": 2 * 10 * 8 * 4}
    run("paused", "--algorithm=idea.SharePrototypes", "--stop_after=1")
    assert main(["train", "--resume=paused"]) == 0
    assert identical(saved_weights("paused"), saved_weights("shared"))
