import re
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
from helpers import TINY_FLAGS, summary, write_classes
from matplotlib import font_manager
from playwright.sync_api import sync_playwright

import fedssl
from fedssl.cli import main
from fedssl.errors import UsageError
from fedssl.reporting import curves, fonts, headline, page_tables, pictures
from fedssl.reporting.drawing import as_file, panels, styled
from fedssl.reporting.page import write_report
from fedssl.storage import RunRecord
from fedssl.storage.report_data import ReportData
from fedssl.storage.scores import Scores

NAMES = ["<img src=x onerror=alert(1)>", "$\\frac{a$ & b", "猫 100%"]
BROWSER = shutil.which("chromium") or shutil.which("google-chrome")


@pytest.fixture(scope="module")
def frozen_folder(image_folder, tmp_path_factory):
    out = tmp_path_factory.mktemp("frozen") / "run"
    flags = [f"--data.source={image_folder}", *TINY_FLAGS, "--adapter=Frozen", "--rounds=1"]
    assert main(["train", *flags, f"--data.root={out.parent}", f"--out={out}"]) == 0
    return out


@pytest.fixture
def frozen_run(frozen_folder):
    """A copy of a run on a frozen encoder, which a test may change."""
    return RunRecord(shutil.copytree(frozen_folder, "frozen"))


@pytest.mark.slow
@pytest.mark.skipif(not BROWSER, reason="needs chromium")
def test_the_report_shows_everything_in_a_browser_and_loads_nothing(train):
    for number, name in enumerate(NAMES):
        write_classes(Path(f"made{number}"), classes=1, per_class=25, seed=number)
        shutil.move(f"made{number}/class0", Path("images", name))
    flags = ["--method=ISogCLR", "--partition=JointShift", "--method.user_verification=1"]
    run = train("--data.source=images", "--report=true", *flags)
    shutil.rmtree("images")
    (report := run / "report.html").unlink()
    assert main(["report", str(run)]) == 0
    with sync_playwright() as playwright:
        page, events = playwright.chromium.launch(executable_path=BROWSER).new_page(), []
        page.set_viewport_size({"width": 1200, "height": 800})
        for event in ("request", "dialog", "console", "pageerror"):
            page.on(event, lambda happened: events.append(getattr(happened, "url", happened)))
        page.goto(url := report.resolve().as_uri())
        widths = page.eval_on_selector_all("img", "all => all.map(image => image.naturalWidth)")
        assert len(widths) == 10
        assert min(widths) > 200
        is_cut = "all => all.map(box => box.scrollWidth > box.clientWidth)"
        assert page.eval_on_selector_all(".wide", is_cut) == [False] * 12
        page.set_viewport_size({"width": 400, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= 400
        scores = Scores.read(run / "scores.json")
        counts = page.locator("#confusion td").all_inner_texts()
        assert list(map(int, counts)) == np.ravel(scores.confusion).tolist()
        page.click("#classes summary")
        assert sorted(page.locator("#classes li").all_inner_texts()) == sorted(NAMES)
        accuracy = page.locator("#headline tr:has-text('probe/accuracy') td:last-child")
        assert accuracy.inner_text() == f"{summary(run)['probe/accuracy']:.1%}"
        assert events == [url]


def test_a_run_without_labels_or_exhibits_still_has_a_report(train, image_folder):
    run = train(f"--data.source={image_folder / 'class0'}", "--centralized")
    assert main(["report", str(run)]) == 0
    page = (run / "report.html").read_text("utf-8")
    assert "rank/effective" in page
    assert "There is no score on test images" in page
    assert "Sample views" not in page


class Still(fedssl.Frozen):
    """An adapter that trains nothing, under another name."""


def test_a_run_that_trains_nothing_gives_its_accuracy_and_draws_no_training(train, monkeypatch):
    for name in ("curves.curves", "curves.spectra", "pictures.views"):
        monkeypatch.setattr(f"fedssl.reporting.{name}", None)  # so that drawing one would fail
    run = train("--adapter=test_report.Still", "--method=BYOL", "--rounds=1", "--report=true")
    shown = (run / "report.html").read_text("utf-8").partition('id="options"')[0]
    assert f"test images is {summary(run)['classifier/accuracy']:.1%}" in shown
    assert "which stayed frozen" in shown
    assert re.findall('role="alert">(.*)</p>', shown) == [
        "Warning: the scores rest on about 18 independent images or groups, so they are rough."
    ]
    assert not [word for word in ("BYOL", "best/", "<th>First") if word in shown]


@pytest.mark.parametrize(
    ("counts", "is_shown"),
    [
        ([[0, 40], [0, 40], [0, 41]], False),
        ([[9, 0]], False),
        ([[0, 40], [0, 10], [0, 41]], True),
        ([[30, 10], [10, 30], [20, 20]], True),
    ],
)
def test_the_holdings_are_shown_only_where_the_clients_differ(frozen_run, counts, is_shown):
    data = ReportData({"classes": np.array(counts)}, ["a"], list("xyz")[: len(counts)])
    data.write(frozen_run.folder.report_data)
    assert ("holdings" in write_report(frozen_run)) == is_shown


def test_clients_that_hold_one_kind_of_image_are_drawn_as_bars():
    data = ReportData(
        {"classes": np.array([[40, 0, 0], [10, 0, 0]])}, ["good", "defect"], ["x", "y"]
    )
    (axes,) = pictures.images_per_client(data).axes
    assert [bar.get_height() for bar in axes.patches] == [40, 10]


@pytest.mark.parametrize(
    ("classes", "titles"), [([0, 1], ["By class", "By client"]), ([-1, -1], ["By client"])]
)
def test_the_map_has_no_panel_of_a_single_colour(classes, titles):
    arrays = {"map/features": np.eye(8), "map/classes": np.repeat(classes, 4)}
    data = ReportData(arrays | {"map/clients": np.arange(8) % 2}, ["a", "b"], ["x", "y"])
    assert [axes.get_title() for axes in pictures.embedding_map(data).axes] == titles


LEFT_OUT = "each label, left out in turn with its group"


@pytest.mark.parametrize(
    ("scores", "words"),
    [
        (
            Scores(
                ["a"], {}, {"images": 100, "groups": 100, "accuracy": 0.5, "balanced_accuracy": 0.4}
            ),
            "accuracy on the test images is 50.0%. Its 95% interval is 40.4% to 59.6%, from 100 "
            "images. With every class counted equally, it is 40.0%.",
        ),
        (
            Scores(["a"], {"groups": [9]}, {"images": 9, "accuracy": 1.0}, of=LEFT_OUT),
            "accuracy on each label, left out in turn, is 100.0%.",
        ),
        (
            Scores(["a"], {"groups": [9], "auroc": [0.7]}, {"images": 9, "auroc": 0.7}),
            "AUROC on the test groups is 0.700. That is on 9 groups.",
        ),
        (
            Scores(["a", "b"], {"mean_error": [0.5, 900.0]}, {"mean_error": 450.25}),
            "error on the test images is 0.5 for a, 900 for b.",
        ),
        (Scores(["a"], {}, {"iou": 0.8, "dice": 0.9}), "mean IoU of 80.0% on the test images."),
        (
            Scores(["good"], {"called_defect": []}, {"auroc": None, "false_alarm_rate": 0.05}),
            "The detector raises a false alarm on 5.0% of the good images.",
        ),
        (
            Scores(["a"], {}, {"images": 9, "groups": 9, "kappa": 0.25}),
            "kappa on the test images is 0.25",
        ),
    ],
)
def test_the_headline_gives_each_tasks_main_score(scores, words):
    assert words in " ".join(headline.main_score(None, scores))


def test_without_a_classifier_the_headline_has_the_probe_and_the_privacy_spent(train):
    run = RunRecord(train("--privacy.noise_multiplier=1", "--rounds=1", "--clients_per_round=4"))
    sentence, detail = headline.main_score(run, None)
    assert sentence.endswith(f"test images is {run.summary['probe/accuracy']:.1%}.")
    assert detail == f"At round 0 it was {run.rows[0]['probe/accuracy']:.1%}."
    spent, uncovered = headline.describe_privacy(run)
    assert f"epsilon {run.summary['privacy/epsilon']:.3g} at delta 1e-05" in spent
    assert "no epsilon covers them" in uncovered


def test_a_frozen_run_keeps_the_warnings_that_are_not_about_training(frozen_run):
    frozen_run.rows[-1] |= {"rank/collapsed": 1, "target/first_share": 1, "probe/accuracy": 0}
    frozen_run.summary["classifier/waiting_labels"] = 7
    collapse, waiting = headline.warnings(frozen_run, None)
    assert "try another --encoder" in collapse
    assert waiting.startswith("Warning: 7 new or changed labels are waiting")


def test_the_sites_table_has_no_column_that_repeats_another(frozen_run):
    def site(name, alone, federated, own):
        scores = {"untouched": alone, "alone": alone, "frozen": federated, "federated": federated}
        ends = {
            k + e: str(v) for k, v in (scores | {"own": own}).items() for e in ("", "_low", "_high")
        }
        return {"site": name, "images": "9", "labels": "9", "federated:own": "0.5", **ends}

    table = page_tables.site_table(
        frozen_run, [site("a", 0.1, 0.2, 0.2), site("b", 0.3, 0.4, 0.5)], None
    )
    assert table.rows[0] == [
        "site",
        "untouched",
        "federated",
        "own",
        "images",
        "labels",
        "scored on",
        "own",
    ]
    assert [cell[:5] for cell in table.rows[2][1:4]] == ["30.0%", "40.0%", "50.0%"]
    assert list(table.legend) == ["untouched", "federated", "own"]


def test_a_curve_that_repeats_another_or_never_moves_is_not_drawn(frozen_run):
    frozen_run.rows = [
        {"round": k, "train/loss": 1 / k, "train/objective": 1 / k, "temperature/mean": 0.5}
        for k in (1, 2)
    ]
    assert curves.panels_of(frozen_run, {**curves.LEARNING, **curves.TEMPERATURES}) == {
        "Loss": ["train/loss"]
    }


@pytest.mark.parametrize("installed", [True, False])
def test_letters_that_the_usual_font_lacks_get_another_or_one_notice(
    installed, monkeypatch, capsys
):
    # matplotlib brings STIX, which has this letter. DejaVu Sans has not.
    letter, stix = "\u1d81", font_manager.findfont("STIXGeneral")
    monkeypatch.setattr(font_manager, "findSystemFonts", lambda: [stix] * installed)
    monkeypatch.setattr(fonts, "_noticed", set())
    fonts._families_for.cache_clear()
    with styled(), warnings.catch_warnings(record=True, action="always") as caught:
        figure, (axes,) = panels(1)
        axes.set_yticks([0], [letter])
        as_file(figure, "svg")
        assert not capsys.readouterr().err
        caught.clear()
        as_file(figure, "png")
        pdf = as_file(figure, "pdf")
    fonts._families_for.cache_clear()
    # Whatever the garbage collector finalises meanwhile may warn too.
    missed = [each for each in caught if "missing from font" in str(each.message)]
    assert (b"STIXGeneral" in pdf, not missed) == (installed, installed)
    assert capsys.readouterr().err.count("No installed font has") == (not installed)


def test_damaged_exhibits_are_named_instead_of_drawn(tmp_path):
    ReportData({"views": np.ones(64)}, ["a"]).write(path := tmp_path / "exhibits.safetensors")
    assert ReportData.read(path).arrays["views"].sum() == 64
    path.write_bytes(path.read_bytes()[:-8] + bytes(8))
    with pytest.raises(UsageError, match=r"exhibits.safetensors is damaged"):
        ReportData.read(path)
