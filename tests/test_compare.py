import csv
import io
import itertools
import json
from pathlib import Path

import pytest
import yaml
from PIL import Image
from scipy import stats

from fedssl.cli import main
from fedssl.reporting.comparison import Comparison
from fedssl.reporting.curves import compared
from fedssl.reporting.tables import render
from fedssl.storage import RunRecord

LOW, HIGH = [0.50, 0.60, 0.55], [0.53, 0.62, 0.59]


def write_run(name, seed, accuracy, rank=10, images=100, fingerprint=1, **options):
    (folder := Path("runs", f"{name}{seed}")).mkdir(parents=True)
    last = {"round": 1, "probe/accuracy": accuracy, "rank/effective": rank, "train/images": images}
    lines = [last.keys(), [0, 0.25, 1, ""], last.values()]
    (folder / "metrics.csv").write_text("".join(",".join(map(str, row)) + "\n" for row in lines))
    facts = {"seeds": {"run": seed}, "data_fingerprint": fingerprint, "format_version": 1}
    (folder / "summary.json").write_text(json.dumps(last | facts))
    config = {"rounds": 1, "seed": seed, "lr": 0.1, "wandb": {"name": folder.name}} | options
    (folder / "config.yaml").write_text(yaml.safe_dump(config))


@pytest.fixture
def compare(capsys):
    def run(*flags):
        assert main(["compare", "runs", "--plot=null", *flags]) == 0
        return capsys.readouterr()

    return run


def test_groups_are_named_by_what_differs_and_tested_in_pairs(compare):
    for seed in range(3):
        write_run("a", seed, LOW[seed])
        write_run("b", seed, HIGH[seed], lr=0.2)
    first, second = csv.DictReader(io.StringIO(compare("--format=csv").out))
    paired = stats.ttest_rel(HIGH, LOW)
    assert (first["group"], second["group"], first["p"]) == ("lr=0.1", "lr=0.2", "")
    figures = [float(second[name]) for name in ("mean", "sd", "p", "gap_low", "gap_high")]
    expected = [0.58, stats.tstd(HIGH), paired.pvalue, *paired.confidence_interval()]
    assert figures == pytest.approx(expected, rel=1e-5)
    text = compare("--plot=plot.png").out
    assert "55.0 ± 5.0" in text
    assert "Warning" not in text
    assert Image.open("plot.png").width > 500


def test_unequal_budgets_splits_and_one_seed_are_said(compare):
    write_run("a", 0, 0.5)
    write_run("b", 0, 0.6, images=200, fingerprint=2, lr=0.2)
    text = compare().out
    for words in ("different numbers of images", "different splits", "seed variance is unknown"):
        assert words in text


def test_rank_by_chooses_without_labels_and_says_what_that_cost(compare):
    for name, accuracy, rank in [("a", 0.5, 10), ("b", 0.7, 20), ("c", 0.6, 30)]:
        write_run(name, 0, accuracy, rank, lr=rank)
    assert (
        "the choice is lr=30. Its probe/accuracy is 10.0 below the highest; "
        "Spearman's correlation is 0.50"
    ) in compare("--rank_by", "rank/effective").out


def test_users_text_stays_text():
    table = [["=1+1", r"a_b & 5% \x{y}", "<b>|*", "-0.5"]] * 2
    assert render(table, "csv").splitlines()[0] == r"'=1+1,a_b & 5% \x{y},<b>|*,-0.5"
    assert r"a\_b \& 5\% \textbackslash{}x\{y\}" in render(table, "latex")
    assert r"| \<b\>\|\* |" in render(table, "markdown")
    assert "\x1b" not in render([["\x1b[2J"]])


def test_mistakes_get_one_line(refused_command):
    write_run("a", 0, 0.5)
    assert "holds no run" in refused_command("compare", "nowhere")
    assert "--metric" in refused_command("compare", "runs", "--metric=knn/accuracy")
    assert "did you mean --rank_by" in refused_command("compare", "runs", "--rankby=x")
    assert "no run has knn/acuracy" in refused_command("compare", "runs", "--also=knn/acuracy")
    assert "--format" in refused_command("compare", "runs", "--format=word")
    Path("runs/a0/summary.json").write_text("{")
    assert "damaged" in refused_command("compare", "runs")


def test_long_names_of_many_groups_do_not_overlap_in_the_plot():
    write_run("a", 0, 0.5)
    groups = {f"{n} {'option=value, ' * 8}": [RunRecord(Path("runs/a0"))] for n in range(12)}
    figure = compared(Comparison(groups, "probe/accuracy"))
    figure.draw_without_rendering()
    boxes = [name.get_window_extent() for name in figure.axes[1].get_yticklabels()]
    assert len(boxes) == 12
    assert not any(upper.overlaps(lower) for upper, lower in itertools.pairwise(boxes))
