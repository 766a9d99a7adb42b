import csv
import io
import itertools
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from helpers import ROOT, summary
from PIL import Image
from scipy import stats

from fedssl.cli import main
from fedssl.reporting.comparison import Comparison
from fedssl.reporting.comparison_plots import compared, for_paper
from fedssl.reporting.tables import render
from fedssl.storage import RunRecord

LOW, HIGH = [0.50, 0.60, 0.55], [0.53, 0.62, 0.59]


def write_run(name, seed, accuracy, rank=10, images=100, fingerprint=1, facts=(), **options):
    (folder := Path("runs", f"{name}{seed}")).mkdir(parents=True)
    last = {"round": 1, "probe/accuracy": accuracy, "rank/effective": rank, "train/images": images}
    lines = [last.keys(), [0, 0.25, 1, ""], last.values()]
    (folder / "metrics.csv").write_text("".join(",".join(map(str, row)) + "\n" for row in lines))
    facts = dict(facts, seeds={"run": seed}, data_fingerprint=fingerprint, format_version=1)
    (folder / "summary.json").write_text(json.dumps(last | facts))
    config = {"rounds": 1, "seed": seed, "lr": 0.1, "wandb": {"name": folder.name}} | options
    (folder / "config.yaml").write_text(yaml.safe_dump(config))


def write_curve(name, seed, accuracies, sent=10**6, **options):
    """A round sends `sent` bytes each way times its number, sees 100 images and takes 2 s."""
    write_run(name, seed, accuracies[-1], rounds=len(accuracies) - 1, **options)
    names = "round,probe/accuracy,train/images,comm/bytes_up,comm/bytes_down,time/round_s"
    rows = [[r, a, 100, sent * r, sent * r, 2] for r, a in enumerate(accuracies)]
    lines = [names, f"0,{accuracies[0]},,,,", *(",".join(map(str, row)) for row in rows[1:]), ""]
    (folder := Path("runs", f"{name}{seed}")).joinpath("metrics.csv").write_text("\n".join(lines))
    last = dict(zip(names.split(","), rows[-1], strict=True))
    (folder / "summary.json").write_text(json.dumps(summary(folder) | last))


def write_grid():
    for (a, algorithm), alpha, seed in itertools.product(enumerate("AB"), (0.1, 10), range(2)):
        gain = 0.1 * (a if alpha < 1 else 1 - a) + 0.02 * seed
        curve = [0.25 + 0.01 * seed, 0.4 + gain, 0.5 + gain]
        write_curve(f"{algorithm}{alpha}-", seed, curve, algorithm=algorithm, alpha=alpha)


def cells(text):
    return [re.split(r"\s{2,}", line.strip()) for line in text.partition("\n\n")[0].splitlines()]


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


def test_wide_letters_keep_the_columns_in_line():
    assert render([["abcde", "x"], ["飞机", "y"]]) == "abcde  x\n飞机   y"


def test_mistakes_get_one_line(refused_command):
    write_run("a", 0, 0.5)
    assert "holds no run" in refused_command("compare", "nowhere")
    assert "--metric" in refused_command("compare", "runs", "--metric=knn/accuracy")
    assert "did you mean --rank_by" in refused_command("compare", "runs", "--rankby=x")
    assert "no run has knn/acuracy" in refused_command("compare", "runs", "--also=knn/acuracy")
    assert "--format" in refused_command("compare", "runs", "--format=word")
    assert "did you mean lr" in refused_command("compare", "runs", "--group_by=lrr")
    assert "--target cannot be" in refused_command("compare", "runs", "--target=high")
    assert "need a curve" in refused_command(
        "compare", "runs", "--metric=total/images", "--target=1"
    )
    assert "--out" in refused_command("compare", "runs", "--out=table.docx")
    assert "cannot read names.yaml" in refused_command("compare", "runs", "--names=names.yaml")
    write_run("b", 0, 0.5, lr=0.2)
    assert "its own name" in refused_command("compare", "runs", "--names={lr=0.1: A, lr=0.2: A}")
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


def test_labels_keep_the_last_option_of_a_long_name():
    write_run("a", 0, 0.5)
    groups = {f"{'option=value, ' * 20}last={n}": [RunRecord("runs/a0")] for n in range(2)}
    figure = compared(Comparison(groups, "probe/accuracy"))
    for labels in (figure.axes[1].get_yticklabels(), figure.legends[0].get_texts()):
        assert [text.get_text().replace("\n", " ") for text in labels] == list(groups)


def test_groups_can_be_named_chosen_and_merged(compare, capsys):
    write_run("a", 0, 0.5, note="x")
    write_run("a", 1, 0.6, note="y")
    write_run("b", 0, 0.7, lr=0.2, note="x")
    assert len(cells(compare().out)) == 4
    ignoring = compare("--ignore=no*", "--names={lr: rate, lr=0.2: Fast}").out
    assert [row[:2] for row in cells(ignoring)[1:]] == [["rate=0.1", "2"], ["Fast", "1"]]
    assert "pools" not in ignoring
    assert "Warning: lr=0.1 pools runs that differ in note." in compare("--group_by=lr").out
    assert main(["compare", "Old=runs/a0", "lr=2=runs/b0", "--plot=null"]) == 0
    named = capsys.readouterr().out
    assert [row[0] for row in cells(named)[1:]] == ["Old", "lr=2"]
    assert "The groups differ in lr." in named


def test_a_pivot_tests_within_each_column_and_says_when_training_only_hurt(compare):
    for seed, (low, high) in enumerate(zip(LOW, HIGH, strict=True)):
        for alpha, start in [(0.1, 0.25), (10, 0.9)]:
            write_curve(f"A{alpha}-", seed, [start, low], algorithm="A", alpha=alpha)
            write_curve(f"B{alpha}-", seed, [start, high], algorithm="B", alpha=alpha)
    said, test = compare("--columns=alpha").out, stats.ttest_rel(HIGH, LOW)
    low, high = (100 * end for end in test.confidence_interval())
    assert (
        "alpha=0.1: algorithm=B against algorithm=A, in probe/accuracy (last, %): "
        f"+3.0 ({low:.1f} to {high:.1f}), p = {test.pvalue:.2g}."
    ) in said
    assert re.findall("(.*): Warning: in probe/accuracy, every group", said) == ["alpha=10"]


def test_a_pivot_in_latex_has_the_best_in_bold_and_a_spread_in_every_column(compare):
    write_grid()
    Path("names.yaml").write_text("A: Theirs\nB: Ours\nalpha: α\nprobe/accuracy: Probe", "utf-8")  # noqa: RUF001
    flags = ["--columns=alpha", "--names=names.yaml", "--also=total/bytes"]
    compare(*flags, "--out=table.tex", "--plot=figure.pdf")
    assert Path("table.tex").read_text("utf-8").replace(r" $\pm$ ", "±").splitlines()[1:] == [
        "% Probe is probe/accuracy (last, %)",
        "% MB is total/bytes (total, MB)",
        r"\toprule",
        r"\multicolumn{1}{c}{} & \multicolumn{2}{c}{$\alpha$=0.1} & "
        r"\multicolumn{2}{c}{$\alpha$=10} \\",
        r"\cmidrule(lr){2-3} \cmidrule(lr){4-5}",
        r" & Probe & MB & Probe & MB \\",
        r"\midrule",
        r"Untrained & 25.5±0.7 &  & 25.5±0.7 &  \\",
        r"Theirs & 51.0±1.4 & 6±0 & \textbf{61.0±1.4} & 6±0 \\",
        r"Ours & \textbf{61.0±1.4} & 6±0 & 51.0±1.4 & 6±0 \\",
        r"\bottomrule",
        r"\end{tabular}",
    ]
    assert b"/Type3" not in (pdf := Path("figure.pdf").read_bytes())
    assert b"/FontFile2" in pdf
    rows = list(csv.DictReader(io.StringIO(compare(*flags, "--format=csv").out)))
    assert [(row["group"], row["mean"]) for row in rows[:2]] == [
        ("Theirs", "0.51"),
        ("Ours", "0.61"),
    ]


@pytest.mark.parametrize(
    ("x", "heading", "fast", "uneven"),
    [
        ("rounds", "Rounds to 60%", "1.50 ± 0.71", "1.00 (1 of 2)"),
        ("images", "Images to 60%", "150 ± 71", "100 (1 of 2)"),
        ("bytes", "MB to 60%", "4 ± 3", "2 (1 of 2)"),
        ("seconds", "Seconds to 60%", "3 ± 1", "2 (1 of 2)"),
    ],
)
def test_the_cost_of_a_target_counts_only_whole_groups_as_best(x, heading, fast, uneven, compare):
    curves = {
        "fast": [[0.2, 0.6, 0.7], [0.2, 0.5, 0.7]],
        "never": [[0.2, 0.3, 0.4]] * 2,
        "uneven": [[0.2, 0.7, 0.7], [0.2, 0.3, 0.4]],
    }
    for name, seed in itertools.product(curves, range(2)):
        write_curve(name, seed, curves[name][seed], method=name)
    table = cells(compare(f"--x={x}", "--target=0.6").out)
    assert [row[-1] for row in table] == [heading, fast, "not reached", uneven]
    assert cells(compare(f"--x={x}", "--target=60").out) == table
    latex = compare(f"--x={x}", "--target=60%", "--format=latex").out.replace(r"$\pm$", "±")
    assert rf"\textbf{{{fast}}} \\" in latex
    assert rf"& {uneven} \\" in latex


def test_a_column_says_what_it_holds_and_the_curves_are_exported(compare):
    write_curve("a", 0, [0.2, 0.3, 0.4, 0.5], sent=1000)
    header, row = cells(compare("--also=comm/bytes_up,time/round_s", "--curves=c.csv").out)
    assert dict(zip(header[-3:], row[-3:], strict=True)) == {
        "probe/accuracy (last, %)": "50.0",
        "comm/bytes_up (mean a round)": "2,000",
        "time/round_s (median a round)": "2",
    }
    header, *points = csv.reader(io.StringIO(Path("c.csv").read_text()))
    assert header[3:] == ["rounds", "images", "bytes", "seconds", "probe/accuracy"]
    assert [point[3:] for point in points[::3]] == [
        ["0", "0", "0", "0", "0.2"],
        ["3", "300", "12000", "6", "0.5"],
    ]


def test_a_papers_figure_has_a_legend_labelled_axes_and_the_mean_over_its_axis():
    write_curve("a", 0, [0.2, 0.4, 0.6])
    write_curve("a", 1, [0.2, 0.6, 0.8])
    block = Comparison({"Ours": [RunRecord(f"runs/a{seed}") for seed in (0, 1)]}, "probe/accuracy")
    figure = for_paper({"": block}, "bytes", 0.5)
    (axes,), (legend,) = figure.axes, figure.legends
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("Megabytes sent", "probe/accuracy (%)")
    assert [text.get_text() for text in legend.get_texts()] == ["Ours", "Target"]
    assert legend.get_title().get_text() == "Mean and range of 2 seeds"
    assert axes.lines[0].get_xydata().ravel() == pytest.approx([0, 20, 2, 50, 6, 70])


@pytest.mark.parametrize("part", ["", "best", "best/encoder.safetensors"])
def test_runs_that_start_from_other_seeds_encoders_form_one_group(capsys, part):
    for lr, seed in itertools.product((0.1, 0.2), range(2)):
        write_run(f"first{lr}-", seed, 0.5, lr=lr, encoder="small_cnn")
        start = Path(f"runs/first{lr}-{seed}", part).resolve()
        write_run(f"then{lr}{seed}-", 0, 0.5 + lr + 0.02 * seed, encoder=str(start), keep_best=seed)
    assert main(["compare", *map(str, sorted(Path("runs").glob("then*"))), "--plot=null"]) == 0
    rows = cells(capsys.readouterr().out)[1:]
    assert [(row[0], row[3]) for row in rows] == [
        ("encoder.lr=0.1", "61.0 ± 1.4"),
        ("encoder.lr=0.2", "71.0 ± 1.4"),
    ]


@pytest.mark.parametrize(
    ("optimizer", "labels", "fingerprint", "names"),
    [
        ("sgd", 0, 1, ["dropout=0, new=usual", "dropout=0.5, new=other"]),
        ("lars", 0, 1, ["optimizer=sgd", "optimizer=lars", "new=other"]),
        ("sgd", 0.1, 1, ["trained_with=a label head", "trained_with=no fault", "new=other"]),
        ("sgd", 0, 2, ["old_reading=True", "old_reading=False", "new=other"]),
    ],
)
def test_an_older_run_differs_only_where_it_behaved_otherwise(
    optimizer, labels, fingerprint, names, compare
):
    method, data = (
        {"class_path": "SimCLR", "label_weight": 1},
        {"label_fraction": labels, "fit": "crop"},
    )
    shared = {
        "optimizer": optimizer,
        "weight_decay": 0,
        "dropout": 0,
        "method": method,
        "data": data,
    }
    write_run("a-first", 0, 0.5, fingerprint=fingerprint, **shared)
    resumed = {"method": method | {"lars_trust": None, "label_norm": False}}
    resumed |= {"data": data | {"legacy": True}, "fingerprint": fingerprint}
    write_run("b-resumed", 1, 0.5, new="usual", **shared | resumed)
    now = shared | {"format_version": 3, "fingerprint": 1}
    write_run("c-new", 2, 0.5, facts={"if_absent": {}}, new="usual", **now)
    other = {"if_absent": {"new": "usual"}}
    write_run("d-other", 0, 0.5, facts=other, new="other", **now | {"dropout": 0.5})
    rows = cells(compare().out)[1:]
    assert [int(row[1]) for row in rows] == ([3, 1] if len(names) == 2 else [2, 1, 1])
    assert all(name in row[0] for name, row in zip(names, rows, strict=True))


@pytest.mark.slow
def test_compare_and_report_never_import_torch(monkeypatch):
    write_curve("a", 0, [0.2, 0.4])
    run = Path("runs/a0")
    script = (
        "import sys; from fedssl.cli import main; "
        f"assert main(['compare', '{run}']) == main(['report', '{run}', '--figures=pdf']) == 0; "
        "assert 'torch' not in sys.modules"
    )
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    subprocess.run([sys.executable, "-c", script], check=True)
    assert b"/Type3" not in (run / "figures/learning.pdf").read_bytes()


def test_names_also_rename_a_group_that_was_named_on_the_command_line(capsys):
    write_run("a", 0, 0.5)
    assert main(["compare", "ours=runs/a0", "--names={ours: Our method}", "--plot=null"]) == 0
    assert "Our method" in capsys.readouterr().out


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_six_columns_with_their_default_headings_fit_a_page(compare):
    write_grid()
    more = ["finetune/accuracy", "personalised/accuracy"]
    for file in Path("runs").glob("*/summary.json"):
        found = json.loads(file.read_text())
        file.write_text(json.dumps(found | dict.fromkeys(more, found["probe/accuracy"])))
    said = compare("--columns=alpha", f"--also={','.join(more)}", "--out=table.tex").out
    assert "Tuned is finetune/accuracy (last, %)" in said
    assert " & Probe & Tuned & Personal & Probe" in Path("table.tex").read_text()
    page = (
        r"\documentclass{article}\usepackage{booktabs}\begin{document}\noindent\small\input{table}"
    )
    Path("page.tex").write_text(page + r"\end{document}")
    log = subprocess.run(["pdflatex", "-halt-on-error", "page"], capture_output=True, check=True)
    assert not re.findall(b"Overfull.*", log.stdout)
