"""A deployment's classifier, best round and table of sites, against those of its simulation."""

import csv
import json
from pathlib import Path

import pytest
import timm
import torch
from grid import deploy, facts, simulate
from helpers import long, rows, summary, write_classes
from safetensors.torch import load_file, save_file

import fedssl
from fedssl.heads.bases import bases_for
from fedssl.heads.gate.ledger import Ledger
from fedssl.heads.self_training import self_train
from fedssl.heads.tasks import classes
from fedssl.models import Encoder, save_encoder

SCORED = ["--classifier.enabled=true", "--eval_every=1", "--clients_per_round=3", "--rounds=2"]
# Only a masked simulation has the gates that every deployment has.
MASKED = [*SCORED, "--secure_aggregation=true"]


@pytest.fixture
def sites(sites):
    """Both sites with labels get ten test images, so that a gate scores them even without masks."""
    for seed, name in enumerate(("site1", "site10"), start=11):
        write_classes(Path("more", name), classes=3, per_class=15, seed=seed)
        for file in Path("more", name).glob("*/*.png"):
            if (folder := Path("sites", name, file.parent.name)).exists():
                file.rename(folder / f"more{file.name}")
    return sites


def forget_earlier_runs():
    for file in Path.home().glob(".cache/fedssl/ledgers/*.safetensors"):
        file.unlink()


def table(run):
    with (run / "sites.csv").open(newline="") as file:
        return {row.pop("site"): row for row in csv.DictReader(file)}


def scores(run):
    return [{k: v for k, v in row.items() if k.startswith("classifier/")} for row in rows(run)]


def assert_same_classifier(deployed, simulated):
    assert scores(deployed)[0]["classifier/images"] > 0
    for ours, theirs in zip(scores(deployed), scores(simulated), strict=True):
        assert ours == pytest.approx(theirs, abs=1e-3)
    for file in ("classifier.safetensors", "best/classifier.safetensors"):
        ours, theirs = load_file(deployed / file), load_file(simulated / file)
        torch.testing.assert_close(ours, theirs, rtol=1e-2, atol=1e-2)
    chosen = [next((run / "best").glob("*.json")).read_text() for run in (deployed, simulated)]
    assert json.loads(chosen[0]) == pytest.approx(json.loads(chosen[1]))


@pytest.mark.parametrize("flags", ["--classifier.alone=true", "--adapter=Frozen"])
def test_the_classifier_and_the_table_are_those_of_a_simulation(sites, flags):
    for settings in sites.nodes.values():
        settings["own_row"] = True
    deployed, simulated = deploy(sites, *MASKED, flags), simulate(*MASKED, flags)
    assert_same_classifier(deployed, simulated)
    for site in ("site1", "site10"):
        assert table(deployed)[site] == table(simulated)[site]
        assert table(deployed)[site]["alone"]


@pytest.mark.parametrize(
    "flag", ["--classifier.alone=true", *long("--data.keep=0.9 --data.keep_by=random")]
)
def test_self_training_gets_the_sums_of_a_simulation(sites, flag, monkeypatch):
    def noting(fitted, ridge, balance, ask, *more):
        def noted(question, given):
            answers[-1].append(ask(question, given))
            return answers[-1][-1]

        return self_train(fitted, ridge, balance, noted, *more)

    monkeypatch.setattr(classes, "self_train", noting)
    for settings in sites.nodes.values():
        settings["own_row"] = True
    # The gate takes unlabelled images only once there are as many as features.
    write_classes(Path("flat"), classes=1, per_class=300, seed=4)
    Path("flat/class0").rename("sites/site2/more")
    flags = [
        *SCORED,
        "--local_steps=1",
        "--rounds=1",
        "--data.label_fraction=0.5",
        "--classifier.self_training=2",
    ]
    flags += ["--secure_aggregation=true", *flag.split()]
    answers = [[]]
    deployed = deploy(sites, *flags)
    answers.append([])
    simulated = simulate(*flags)
    assert len(answers[0]) >= 2 * (2 + 1)
    torch.testing.assert_close(answers[0][:6], answers[1][:6], rtol=1e-2, atol=1e-2)
    assert_same_classifier(deployed, simulated)
    for site in ("site1", "site10") * ("alone" in flag):
        assert table(deployed)[site] == table(simulated)[site]


def test_the_spectral_map_and_evened_guesses_are_those_of_a_simulation(sites, monkeypatch):
    def noting(moments, view_grams, blocks):
        found.append(view_grams)
        return bases_for(moments, view_grams, blocks)

    found = []
    monkeypatch.setattr(classes, "bases_for", noting)
    for seed, site in enumerate(["site1/unlabelled", "site2/more"]):
        write_classes(Path(f"flat{seed}"), classes=3, per_class=45, seed=40 + seed)
        for file in Path(f"flat{seed}").glob("*/*"):
            Path("sites", site).mkdir(exist_ok=True)
            file.rename(f"sites/{site}/{file.parent.name}-{file.name}")
    save_file(timm.create_model("test_vit").state_dict(), "vit.safetensors")
    flags = [*MASKED, "--rounds=1", "--adapter=Frozen", "--encoder=timm/test_vit"]
    flags += ["--encoder_weights=vit.safetensors", "--encoder_blocks=[1, 2]"]
    flags += ["--classifier.spectral=true", "--classifier.self_training=2"]
    deployed, grams = deploy(sites, *flags), found[0]
    asked = [payload.facts["task"] for payload in sites.sent("query.sums")]
    assert asked.count("guesses") == 2 * 3 * asked.count("view_moments") > 0
    found.clear()
    assert_same_classifier(deployed, simulate(*flags))
    torch.testing.assert_close(grams, found[0], rtol=1e-3, atol=1e-7)


def test_a_limit_on_the_labels_holds_in_a_deployment(sites):
    def labels(*flags, out):
        forget_earlier_runs()
        deploy(sites, *MASKED, "--rounds=1", *flags, out=out)
        files = Path.home().glob(".cache/fedssl/ledgers/*.labels.safetensors")
        return sum(len(Ledger(file).keys) for file in files)

    assert labels(out="all") > 30
    assert labels("--probe.labels=15", out="some") == 15


def test_one_more_label_waits_and_moves_no_image_between_splits(sites, capsys):
    flags = [*MASKED, "--rounds=1", "--adapter=Frozen"]
    before = deploy(sites, *flags, out="before")
    for number in range(3):
        Path(f"sites/site2/{number}.png").rename(f"sites/site1/class0/00{number}.png")
    after = deploy(sites, *flags)
    waiting = summary(after)["classifier/waiting_labels"]
    assert f"{waiting:.0f} new or changed labels are waiting" in capsys.readouterr().out
    assert waiting + summary(after)["classifier/waiting_held_out"] == 3
    assert summary(after)["classifier/images"] == summary(before)["classifier/images"]
    heads = (load_file(run / "classifier.safetensors")["weight"] for run in (before, after))
    torch.testing.assert_close(*heads, rtol=1e-3, atol=1e-3)


def test_one_more_test_patient_shows_only_in_a_row_that_the_site_agrees_to_send(sites, capsys):
    for seed, name in enumerate(("site1", "site10", "site2"), start=20):
        Path("sites", name).rename(f"{name}_train")
        write_classes(Path("sites", name, "test"), classes=3, per_class=2, seed=seed)
        Path(f"{name}_train").rename(Path("sites", name, "train"))
    flags = [*MASKED, "--rounds=1", "--adapter=Frozen"]
    before = deploy(sites, *flags, out="before")
    write_classes(Path("new"), classes=1, per_class=1, seed=30)
    Path("new/class0/0.png").rename("sites/site10/test/class0/new.png")
    after = deploy(sites, *flags, out="after")
    assert "1 held-out labels are waiting" in capsys.readouterr().out
    assert (after / "scores.json").read_text() == (before / "scores.json").read_text()
    means = [
        {k: v for k, v in summary(r).items() if k.startswith("sites/")} for r in (before, after)
    ]
    assert means[0]["sites/federated"] > 0
    assert means[1] == pytest.approx(means[0])
    sites.nodes[10]["own_row"] = True
    assert table(deploy(sites, *flags))["site10"]["test_images"] == "7"


@pytest.mark.slow
def test_under_secure_aggregation_the_sums_are_masked_and_a_row_needs_consent(sites):
    sites.nodes[10]["own_row"] = True
    flags = [*SCORED, "--rounds=1", "--secure_aggregation=true"]
    deployed = deploy(sites, *flags)
    assert_same_classifier(deployed, simulate(*flags))
    assert list(table(deployed)) == ["site10"]
    sums = [t for reply in sites.received("query.sums") for t in reply.extras.values()]
    assert min(t.double().abs().median() for t in sums if t.numel() > 9) > 2**56


def test_a_site_may_decline_its_row_or_keep_its_labels_out(sites):
    whole = deploy(sites, *SCORED, "--rounds=1", out="whole")
    sites.nodes[10]["own_row"] = False
    declined = deploy(sites, *SCORED, "--rounds=1", out="declined")
    assert list(table(declined)) == ["site1", "site2"]
    assert scores(declined) == scores(whole)
    sites.nodes[10]["labels"] = False
    without = deploy(sites, *SCORED, "--rounds=1")
    assert summary(without)["classifier/images"] == int(table(whole)["site1"]["test_images"])


def test_the_last_round_is_kept_if_no_site_sends_its_row(sites, capsys):
    sites.is_lost = lambda envelope: envelope.metadata.message_type == "query.row"
    run = deploy(sites, *SCORED, "--rounds=1")
    assert (summary(run)["round"], table(run)) == (1, {})
    assert "sites.csv has no rows" in capsys.readouterr().out


@pytest.mark.parametrize("is_secure", [False, True])
def test_a_round_whose_evaluation_a_site_missed_is_not_best(sites, is_secure, capsys):
    """Under masks its labels joined together with the others', whose sums would give them away."""
    write_classes(Path("sites/site3"), classes=3, per_class=6, seed=5)
    sites.start("site3")
    sites.is_lost = lambda e: (
        (facts(e).get("task"), facts(e).get("done"), sites.site_of(e)) == ("census", 1, "site10")
    )
    flags = ["--rounds=1", "--lr=0", "--keep_best=classifier/val_accuracy"]
    run = deploy(sites, *SCORED, *flags, f"--secure_aggregation={is_secure}")
    assert json.loads((run / "best/choice.json").read_text())["round"] == 0
    if is_secure:
        assert "bring back the absent sites" in capsys.readouterr().out
        assert {p.facts["task"] for p in sites.sent("query.sums") if p.facts["done"]} == {
            "census",
            "admit",
        }
    else:
        assert list(table(run)) == ["site1", "site2", "site3"]


def test_a_round_whose_validation_labels_were_kept_back_is_not_best(sites, monkeypatch):
    """Each site's training labels make an intake alone, but its validation labels do not."""
    monkeypatch.setattr("fedssl.heads.census.FEWEST_TO_VALIDATE", 1)
    monkeypatch.setattr("fedssl.heads.gate.gate._OWN_INTAKE_GROUPS_PER_OUTPUT", 1)
    monkeypatch.setattr("fedssl.heads.gate.gate._OWN_INTAKE_GROUPS", 25)
    write_classes(Path("sites/site3"), classes=3, per_class=15, seed=5)
    sites.start("site3")
    sites.is_lost = lambda e: (
        (facts(e).get("task"), facts(e).get("done"), sites.site_of(e)) == ("census", 1, "site10")
    )
    run = deploy(sites, *MASKED, "--rounds=1", "--data.val_fraction=0.1", "--keep_best=auto")
    assert ["classifier/cv_loss" in row for row in scores(run)] == [False, True]
    assert json.loads((run / "best/choice.json").read_text())["round"] == 0


def test_the_classifier_that_an_absent_site_held_up_is_fitted_when_it_is_back(sites, capsys):
    write_classes(Path("sites/site3"), classes=3, per_class=6, seed=5)
    sites.start("site3")
    is_lost = sites.is_lost
    sites.is_lost = lambda e: (
        (facts(e).get("task"), facts(e).get("done"), sites.site_of(e)) == ("census", 1, "site10")
    )
    run = deploy(sites, *MASKED, "--rounds=1")
    assert "--adapter Frozen and this run as its --encoder" in capsys.readouterr().out
    assert (run / "classifier.safetensors").exists()
    sites.is_lost = is_lost
    flags = ["--rounds=1", "--adapter=Frozen", f"--encoder={run}"]
    again = deploy(sites, *MASKED, *flags, out="again")
    assert summary(again)["classifier/images"] == scores(run)[0]["classifier/images"]


def test_early_stopping_follows_the_sites_scores(sites):
    stop = "{class_path: EarlyStopping, monitor: classifier/val_accuracy, mode: max, patience: 1}"
    flags = [*MASKED, "--rounds=9", f"--callbacks+={stop}"]
    deployed, simulated = deploy(sites, *flags), simulate(*flags)
    assert summary(deployed)["round"] == summary(simulated)["round"] < 9


@pytest.mark.parametrize("is_secure", [False, True])
def test_if_a_site_leaves_midway_the_fit_starts_again_unless_that_would_expose_it(sites, is_secure):
    write_classes(Path("sites/site3"), classes=3, per_class=6, seed=5)
    sites.start("site3")
    sites.is_lost = lambda e: facts(e).get("task") == "left_out" and sites.site_of(e) == "site3"
    run = deploy(sites, *SCORED, "--rounds=1", f"--secure_aggregation={is_secure}")
    questions = [payload.facts["task"] for payload in sites.sent("query.sums")]
    assert questions.count("moments") == 2 * (4 if is_secure else 4 + 3)
    assert ("classifier/accuracy" in summary(run)) != is_secure


@pytest.mark.parametrize("is_secure", [False, True])
def test_a_dropout_by_chance_leaves_no_site_out_of_a_sum(sites, is_secure):
    run = deploy(sites, *SCORED, "--dropout=0.5", f"--secure_aggregation={is_secure}")
    assert len({row["classifier/images"] for row in scores(run)}) == 1


def test_a_site_that_restarts_between_messages_ends_with_the_servers_classifier(sites):
    sites.is_late = lambda envelope: sites.workers.clear()
    ours = load_file(deploy(sites, *SCORED, "--rounds=1") / "classifier.safetensors")
    theirs = load_file(next(Path("results").glob("*/classifier.safetensors")))
    torch.testing.assert_close(ours, theirs)


def test_a_sites_own_copy_scales_its_images_as_the_servers_does(sites):
    save_encoder(Encoder("tiny_cnn", "group", 16, [0.1] * 3, [0.9] * 3), "start.safetensors")
    run = deploy(sites, *SCORED, "--rounds=1", "--adapter=Frozen", "--encoder=start.safetensors")
    images = torch.rand(4, 3, 16, 16)
    ours, theirs = (fedssl.load_classifier(each) for each in (run, next(Path("results").iterdir())))
    assert theirs.encoder.scaling == ours.encoder.scaling
    torch.testing.assert_close(theirs(images), ours(images))


def test_under_the_default_quorum_a_sum_that_stays_masked_only_skips_the_evaluation(sites):
    sites.is_lost = lambda e: facts(e).get("task") == "left_out" and sites.site_of(e) == "site1"
    run = deploy(sites, *SCORED, "--rounds=1", "--secure_aggregation=true", quorum=0.51)
    assert summary(run)["round"] == 1


def test_candidates_are_tried_under_masks_as_in_a_simulation(sites, capsys):
    two = "--candidates=[{norm: group}, {norm: batch}]"
    flags = [*SCORED, "--rounds=1", "--secure_aggregation=true", two]
    assert_same_classifier(deploy(sites, *flags), simulate(*flags))
    assert capsys.readouterr().out.count("The labels choose") == 2
