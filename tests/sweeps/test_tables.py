import shlex
from pathlib import Path

import pytest
import yaml
from helpers import summary

from benchmarks import table
from fedssl.errors import UsageError
from fedssl.options.layers import read_arguments
from fedssl.run.building import check_flags, configure
from fedssl.storage import RunRecord


@pytest.mark.parametrize("path", sorted(table.TABLES.iterdir()), ids=lambda path: path.stem)
def test_every_cell_of_every_table_is_a_valid_run(path):
    described = yaml.safe_load(path.read_bytes())
    for budget in described["budgets"]:
        sections = table.cells(described, budget)
        first = next(iter(sections.values()))
        tried = [
            first[row] + t.split() for row, own in described.get("trials", {}).items() for t in own
        ]
        for flags in [*tried, *(flags for rows in sections.values() for flags in rows.values())]:
            check_flags(configure(read_arguments(flags)))
        for section, figures in described.get("published", {}).items():
            assert figures.keys() <= sections[section].keys()


def test_a_table_keeps_published_figures_in_a_column_of_their_own(tiny, train, forks):
    described = {"seeds": 1, "budgets": {"tiny": shlex.join(tiny)}, "published": {"": {"B": 85.0}}}
    Path("mine.yaml").write_text(yaml.safe_dump(described | {"rows": {"A": "", "B": "--lr 0.2"}}))
    train(out="runs/tables/mine-tiny/a/seed0")
    with pytest.raises(SystemExit, match="False"):
        table.main("mine.yaml")
    header, _, _, row = Path("runs/tables/mine-tiny/table.md").read_text().splitlines()[:4]
    accuracy = summary("runs/tables/mine-tiny/b/seed0")["probe/accuracy"]
    assert header.endswith("| Published, at the paper's budget |")
    assert row.endswith("| 85.0 |")
    assert f"| {100 * accuracy:.1f} |" in row
    assert Path("runs/tables/mine-tiny/curves.png").exists()


def test_each_row_is_tuned_on_validation_and_its_best_trial_is_its_first_seed(
    tiny, sweeps_in_process
):
    trials = {"A": ["--server.lr 0", "--server.lr 0.1"], "B": ["--lr 1e30", "--lr 0.1"]}
    described = {"seeds": 2, "budgets": {"tiny": shlex.join([*tiny, "--clients_per_round=3"])}}
    described |= {"rows": {"A": "", "B": "--algorithm Median"}, "trials": trials}
    described |= {"settings": [{"One": "", "Two": "--batch_size 4"}], "only": {"Two": "A"}}
    Path("mine.yaml").write_text(yaml.safe_dump(described))
    with pytest.raises(SystemExit, match="False"):
        table.main("mine.yaml")
    assert len(sweeps_in_process) == 4 + 2 + 2
    root = Path("runs/tables/mine-tiny")
    scores = {
        t: summary(root / "trials/a" / table.slug(t))["probe/val_accuracy"] for t in trials["A"]
    }
    best = max(scores, key=scores.get)
    assert RunRecord(root / "two-a/seed1").config["server.lr"] == float(best.split()[1])
    a, b = (root / "table.md").read_text().splitlines()[3:5]
    assert a.endswith(f"| yes | {best} |")
    assert b.endswith("| no | --lr 0.1 |")
    Path("mine.yaml").write_text(yaml.safe_dump(described | {"trials": trials | {"A": [""]}}))
    with pytest.raises(UsageError, match="different numbers of trials"):
        table.main("mine.yaml")
