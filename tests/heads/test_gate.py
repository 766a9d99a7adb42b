"""From the server's side: nothing that it is sent, over any number of runs, is one patient's."""

import itertools
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import summary, table
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from in_memory import asking, dealt, fit_on, site_of, task_for, write_patients

import fedssl
from fedssl.cli import main
from fedssl.data.images import Target
from fedssl.heads.census import Census
from fedssl.heads.fitting import fit
from fedssl.heads.gate.jitter import jitter
from fedssl.heads.gate.ledger import Ledger, Ledgers, load_or_create_secret
from fedssl.heads.gate.rules import SLOTS
from fedssl.heads.queries import BadQuery
from fedssl.heads.scoring import metrics_of, shown_scores
from fedssl.heads.simulation import SimulatedSites
from fedssl.heads.tallies import LOG_ODDS_EDGES

WIDTH = 128
CLASSES = task_for(3, is_gated=True)
TARGETS = task_for([Target("rare"), Target("common"), Target("age", True)], is_gated=True)


def patients(count, images=1):
    groups = torch.arange(count).repeat_interleave(images)
    features = torch.randn(count, WIDTH)[groups] + 0.3 * torch.randn(len(groups), WIDTH)
    return features, groups % 3, groups


def chart(count):
    """Only the first patient has the rare finding."""
    features, _, groups = patients(count)
    values = torch.stack([groups == 0, groups % 2 == 1, 60 + 15 * torch.randn(count)], dim=1)
    return features, values, groups


class Server:
    """It keeps all that it has been sent, over runs on three sites whose ledgers last."""

    def __init__(self, task, min_sites=3):
        self.task, self.min_sites, self.ledgers, self.transcript = task, min_sites, Ledgers(), []

    def run(self, train, absent=(), **more):
        parts = dealt({"train": train, **more}, 3)
        parts = [None if place in absent else part for place, part in enumerate(parts)]
        self.census = Census(may_fit_val=False)
        options = {"ledgers": self.ledgers, "min_sites": self.min_sites, "census": self.census}
        return fit_on(self.task, *parts, transcript=self.transcript, **options)

    def received(self, name):
        return [sums[name] for _, _, sums in self.transcript if name in sums]


def first(train, count):
    return tuple(part[train[2] < count] for part in train)


def span_of(gram):
    values, axes = torch.linalg.eigh(gram)
    return axes[:, values.abs() > 1e-7]


def differences(sums):
    return [*sums, *(a - b for a, b in itertools.combinations(sums, 2))]


def closest_guess(sums, features):
    """The largest cosine of an image with one of these vectors, or with a difference of two."""
    found = torch.stack(differences(list(torch.cat(sums))))
    found = found[found.norm(dim=1) > 1e-6]
    return (F.normalize(found) @ F.normalize(features.double()).T).abs().max().item()


def fewest_in_a_span(grams, features, groups):
    """Of the groups that no Gram matrix, nor a difference of two, can tell apart.

    Spans can be intersected, so a set of images stands out if no other is in just the same ones.
    """
    features = F.normalize(features.double())
    spans = [span for span in map(span_of, differences(grams)) if span.shape[1]]
    is_inside = torch.stack([(features @ span).norm(dim=1) > 1 - 1e-6 for span in spans], dim=1)
    patterns = is_inside[is_inside.any(dim=1)].unique(dim=0)
    return min(len(groups[(is_inside == own).all(dim=1)].unique()) for own in patterns)


def test_one_more_label_changes_no_sum_until_ten_groups_have_come():
    server, train = Server(CLASSES), patients(40)
    for count, waiting in {30: 0, 31: 1, 39: 9, 40: 0}.items():
        server.run(first(train, count))
        assert server.census.admission.waiting == waiting
    sums = server.received("sums")
    assert [torch.equal(sums[0], each) for each in sums] == [True, True, True, False]
    assert span_of(server.received("gram")[3] - server.received("gram")[0]).shape[1] == 10


@pytest.mark.parametrize("min_sites", [1, 3])
def test_many_images_of_few_patients_are_in_no_sum(min_sites):
    server = Server(CLASSES, min_sites)
    assert server.run(patients(9, images=12)) is None
    assert {query for query, _, _ in server.transcript} == {"census", "admit"}
    assert server.census.admission.waiting == 108


def test_without_masks_each_site_needs_ten_groups_of_its_own():
    server = Server(CLASSES, min_sites=1)
    features, _, groups = patients(29)
    server.run((features, groups % 2, groups))
    assert (server.census.sizes["train/groups"], server.census.admission.waiting) == (20, 9)


def test_a_patient_with_most_of_the_images_counts_as_one():
    server, (features, labels, groups) = Server(CLASSES), patients(12)
    features = torch.cat([features, features[:1] + 0.01 * torch.randn(200, WIDTH)])
    server.run((features, F.pad(labels, (0, 200)), F.pad(groups, (0, 200))))
    (gram,), (total,) = server.received("gram"), server.received("total")
    assert closest_guess([total[None], torch.linalg.eigh(gram)[1].T[-1:]], features[:1]) < 0.8


def test_empty_cells_make_no_second_gram_matrix_and_show_nobody():
    server, train = Server(TARGETS), chart(40)
    train[1][:3, 2] = torch.nan
    server.run(train)
    assert len(server.received("gram")) == 1
    assert closest_guess(server.received("sums"), train[0]) < 0.8


@pytest.mark.parametrize("is_number", [False, True])
def test_the_only_patient_with_a_value_keeps_their_features_and_age(is_number):
    """Least squares on the sums would give that patient's whole row."""
    task = task_for([Target("rare", is_number), *TARGETS.outputs.targets[1:]], is_gated=True)
    likenesses, age_errors = [], []
    for _ in range(12):
        server, (features, values, groups) = Server(task), chart(40)
        values[0, 0] = 7 if is_number else 1
        server.run((features, values, groups))
        (sums,), (gram,), (total,) = map(server.received, ("sums", "gram", "total"))
        likenesses.append(closest_guess([sums[:1]], features[:1]))
        ages = (sums[2] - 60 * total) @ torch.linalg.pinv(gram, rtol=1e-9)
        age_errors.append(60 + ages @ sums[0] / values[0, 0] - values[0, 2])
    assert max(likenesses) < 0.8
    assert torch.stack(age_errors).square().mean().sqrt() > 15  # no better than the mean age


def test_corrections_wait_and_then_hide_among_their_whole_intake():
    server, (features, labels, groups) = Server(CLASSES), patients(60)
    server.run(first((features, labels, groups), 30))
    server.run((features, labels, groups))
    changed = labels.clone()
    changed[30:39] = (changed[30:39] + 1) % 3
    server.run((features, changed, groups))
    assert server.census.admission.waiting == 9
    changed[0] = 1  # the only one of the first intake, whose span the server knows
    server.run((features, changed, groups))
    _, before, waiting, after = server.received("sums")
    assert torch.equal(before, waiting)
    assert server.census.admission.waiting == 0
    assert server.received("masses")[-1].tolist() == changed.bincount().tolist()
    change = torch.linalg.lstsq(F.normalize(features.double()).T, (after - before).T).solution
    assert (change[0].abs() / change[:30].norm(dim=0)).max() < 0.8


def test_a_value_that_is_filled_in_later_is_in_no_total_by_itself():
    server, (features, values, groups) = Server(TARGETS), chart(30)
    blanks = values.clone()
    blanks[1:, 2] = torch.nan
    for known in (1, 9, 12, 13):
        blanks[:known, 2] = values[:known, 2]
        server.run((features, blanks, groups))
    totals = [sums["totals"][2] for query, _, sums in server.transcript if query == "counts"]
    assert totals == pytest.approx([0, 0, *[values[:12, 2].double().sum().item()] * 2])


@settings(max_examples=10)
@given(
    st.lists(
        st.tuples(
            st.integers(5, 70),
            st.sets(st.integers(0, 2), max_size=1),
            st.sets(st.integers(0, 69), max_size=1),
        ),
        min_size=2,
        max_size=5,
    )
)
def test_as_labels_images_and_sites_come_and_go_no_span_is_under_ten_groups(runs):
    server, train = Server(CLASSES), patients(70)
    for count, absent, deleted in runs:
        is_here = (train[2] < count) & ~torch.isin(train[2], torch.tensor(list(deleted)))
        server.run(tuple(part[is_here] for part in train), absent)
    assume(grams := server.received("gram"))
    assert fewest_in_a_span(grams, train[0], train[2]) >= 10


def test_an_absent_site_takes_its_intakes_out_until_it_is_back_unless_they_are_its_own():
    for count, goes_on in {60: False, 300: True}.items():
        server, (features, _, groups) = Server(CLASSES), patients(count)
        train = features, groups % 2, groups
        whole = server.run(train)
        assert bool(server.run(train, absent=[1])) == goes_on
        torch.testing.assert_close(server.run(train).head, whole.head)


def test_an_admission_that_lost_a_site_midway_costs_no_label():
    def losing(query, given):
        answers = asking(sites[: 2 if query == "admit" else 3])(query, given)
        if query == "admit":
            raise ConnectionError
        return answers

    server, train = Server(CLASSES), patients(30)
    parts = enumerate(dealt({"train": train}, 3))
    sites = [site_of(CLASSES, part, server.ledgers, str(place)) for place, part in parts]
    with pytest.raises(ConnectionError):
        fit(CLASSES, losing)
    assert server.run(train)
    assert server.census.sizes["train/images"] == 30


def test_what_was_fitted_is_never_held_out():
    server, train = Server(CLASSES), patients(40)
    server.run(first(train, 30))
    fitted = server.run(first(train, 20), test=tuple(part[20:] for part in train))
    assert (fitted.tallies["cv/images"], fitted.tallies["test/images"]) == (30, 10)


def test_one_more_held_out_patient_does_not_show_in_the_summed_errors():
    """Each run has new ledgers, as if the earlier ones had been moved away."""
    train, test = chart(30), chart(40)
    test = *test[:2], test[2] + 30
    fits = [Server(TARGETS).run(train, test=first(test, 30 + count)) for count in range(34, 41)]
    errors = (fits[0].head(test[0]) - test[1]).abs()[:, 2]
    told = torch.stack([fitted.tallies["test/errors"][2] for fitted in fits])
    assert (told.diff() - errors[34:]).square().mean().sqrt() > errors.std()
    assert told[-1].item() == pytest.approx(errors.sum().item(), rel=0.15)


def held_out(count, task=CLASSES):
    features, labels, groups = (patients if task is CLASSES else chart)(count)
    return features, labels, groups + 3000


def told_of(server, split, train, images, absent=()):
    """Returns all that the server is sent about the scores of this split, in one more run."""
    assert server.run(train, absent, **{split: images})
    query, _, sums = server.transcript[-1]
    assert query == "held_out_tallies"
    return torch.cat([t.flatten() for name, t in sums.items() if name.startswith(f"{split}/")])


@pytest.mark.parametrize("split", ["val", "test"])
@pytest.mark.parametrize("task", [CLASSES, TARGETS], ids=["classes", "targets"])
def test_no_tally_moves_until_ten_held_out_groups_are_new_or_corrected(task, split):
    server, train = Server(task), (patients if task is CLASSES else chart)(30)
    features, labels, groups = whole = held_out(30, task)
    before = told_of(server, split, train, first(whole, 3020))
    for more in (1, 9):
        assert torch.equal(told_of(server, split, train, first(whole, 3020 + more)), before)
        assert server.census.metrics() == {"waiting_labels": 0, "waiting_held_out": more}
    assert not torch.equal(joined := told_of(server, split, train, whole), before)
    for count in (1, 9, 10):
        changed = labels.clone()
        changed[:count] = (labels[:count] + 1) % (3 if task is CLASSES else 2)
        told = told_of(server, split, train, (features, changed, groups))
        assert torch.equal(told, joined) == (count < 10)
        assert server.census.metrics()["waiting_held_out"] == count % 10
    if task is CLASSES:
        confusion = server.received(f"{split}/confusion")[-1]
        assert confusion.sum(1).tolist() == changed.bincount().tolist()


@pytest.mark.parametrize("min_sites", [1, 3])
def test_deleted_held_out_labels_wait_and_never_leave_one_patient_in_a_tally(min_sites):
    server, train, (features, labels, groups) = (
        Server(CLASSES, min_sites),
        patients(30),
        held_out(11),
    )
    test = features, labels, 3 * groups  # all at one site
    server.run(train, test=test)
    for deleted, scored, waiting in ((1, 11, 1), (9, 11, 9), (10, 0, 0), (0, 11, 0)):
        kept, rest = (tuple(part[k] for part in test) for k in (slice(deleted, 11), slice(deleted)))
        assert server.run(train, test=kept, unlabelled=rest).tallies["test/images"] == scored
        assert server.census.metrics()["waiting_held_out"] == waiting


def test_with_under_ten_held_out_groups_the_left_out_scores_stand_in_and_one_line_says_so():
    server, (features, labels, groups) = Server(CLASSES), patients(9, images=4)
    fitted = server.run(patients(30), test=(features, labels, groups + 3000))
    assert not fitted.tallies["test/confusion"].any()
    assert "left out in turn" in shown_scores(fitted, CLASSES).of
    assert metrics_of(fitted, CLASSES)["val_images"] == 30
    (line,) = server.census.remarks()
    assert line.startswith("36 held-out labels are waiting")
    assert "fall back" in line


@pytest.mark.parametrize("how", ["deleted", "fitted", "validated"])
def test_a_held_out_patient_who_goes_costs_the_scores_of_their_intake_and_no_more(how):
    server, train, test = Server(CLASSES), patients(30), held_out(24)
    before = server.run(train, test=first(test, 3012))
    server.run(train, test=test)
    last, more = tuple(part[23:] for part in test), {}
    if how == "fitted":  # with enough others to join at once
        others = (*patients(9)[:2], torch.arange(9) + 30)
        train = tuple(map(torch.cat, zip(train, last, others, strict=True)))
    elif how == "validated":
        more = {"val": tuple(map(torch.cat, zip(last, patients(9), strict=True)))}
        more["val"][2][1:] += 6000
    after = server.run(train, test=first(test, 3023), **more)
    assert (after.tallies["test/images"], after.tallies["val/images"]) == (12, 0)
    assert "11 held-out labels are not scored" in " ".join(server.census.remarks())
    if how != "fitted":
        torch.testing.assert_close(after.head, before.head, rtol=0, atol=0)


def test_an_absent_site_costs_the_held_out_scores_and_not_the_classifier():
    server, (features, _, groups) = Server(CLASSES), patients(300)
    train, test = (features, groups % 2, groups), held_out(12)
    before = told_of(server, "test", train, test)
    assert not told_of(server, "test", train, test, absent=[1]).any()
    assert "fall back" in " ".join(server.census.remarks())
    assert torch.equal(told_of(server, "test", train, test), before)


def test_corrections_in_an_intake_that_is_not_scored_hide_no_other():
    server, train, (features, labels, groups) = Server(CLASSES), patients(30), held_out(24)
    before = told_of(server, "test", train, first((features, labels, groups), 3012))
    server.run(train, test=(features, labels, groups))
    changed = labels.where(groups < 3011, (labels + 1) % 3)
    told = told_of(server, "test", train, first((features, changed, groups), 3023))
    assert torch.equal(told, before)


def test_held_out_groups_that_join_draw_no_new_jitter_for_the_same_labels():
    server, train = Server(TARGETS), chart(30)
    server.run(train)
    server.run(train, test=held_out(12, TARGETS))
    assert torch.equal(*server.received("output_squares"))


def test_ledgers_from_before_held_out_images_had_any_still_open(tmp_path):
    server, train, test = Server(CLASSES), patients(30), held_out(12)
    server.ledgers = Ledgers(tmp_path)
    before = server.run(train)
    assert {file.name.split(".")[1] for file in tmp_path.glob("*.safetensors")} == {"labels"}
    for _ in range(2):
        server.ledgers = Ledgers(tmp_path)
        after = server.run(train, test=test)
        torch.testing.assert_close(after.head, before.head)
        assert after.tallies["test/images"] == 12


def test_guesses_that_have_nearly_settled_give_away_no_image():
    server = Server(task_for(3, is_gated=True, self_training=8))
    features, labels, groups = patients(400)
    features += 0.5 * torch.randn(3, WIDTH)[labels]
    for count in (30, 31):
        train, rest = first((features, labels, groups), count), (features, labels, groups)
        server.run(train, unlabelled=tuple(part[count:] for part in rest))
    assert len(server.received("sums")) == 2 * 13
    assert closest_guess(server.received("sums"), features) < 0.8
    assert torch.equal(*server.received("gram")[1::2])


def test_guesses_under_two_heads_that_nearly_agree_give_away_no_image():
    """The two heads disagree about one image or so, and no ledger changes between the runs."""
    server, (features, labels, groups) = Server(CLASSES), patients(330)
    features += 0.5 * torch.randn(3, WIDTH)[labels]
    whole = features, labels, groups
    for is_balanced in (True, False):
        server.task = task_for(3, is_gated=True, self_training=5, balanced=is_balanced)
        server.run(first(whole, 31), unlabelled=tuple(part[31:] for part in whole))
    guessed = [sums["sums"] for query, _, sums in server.transcript if query == "guesses"]
    one, other = torch.cat(guessed).chunk(2)
    assert (F.normalize(one - other) @ F.normalize(features.double()).T).abs().max() < 0.8


@pytest.mark.parametrize("has_findings", [False, True])
def test_the_only_patient_with_a_label_is_not_given_away_by_left_out_outputs(has_findings):
    """Each exact one would be an equation for the features, whose span the server knows."""
    server = Server(TARGETS if has_findings else CLASSES)
    features, truths, groups = chart(15)
    server.run((features, truths if has_findings else (1 + groups % 2) * (groups > 0), groups))
    name = "left_out" if has_findings else "own_outputs"
    ((given, sums),) = [rest for query, *rest in server.transcript if query == name]
    if has_findings:
        told = sums["odds"][:, 0, 1] @ (LOG_ODDS_EDGES[1:] + LOG_ODDS_EDGES[:-1]) / 24 + 0.5
    else:
        told = sums["outputs"][:, 0]
    features = F.normalize(features.double())
    target = (server.received("sums")[0] @ torch.linalg.pinv(features))[0, 0]
    inputs = (features[0] - given["mean"]) @ given["eigenvectors"]
    outputs = given["gains"] @ (inputs * given["projected_targets"][:, 0]) + given["mean_target"][0]
    leverages = given["gains"] @ inputs.square() + 1 / given["mass"]
    exact = target - (target - outputs) / (1 - leverages)
    assert (told - exact).std() > 0.02  # the histogram's bins alone leave 0.003


def test_the_jitter_has_the_variance_of_two_groups_and_depends_on_the_secret():
    def noise(secret, images):
        ledgers, (features, _, groups) = Ledgers(), patients(100, images)
        site = site_of(task, {"train": (features, groups, groups)}, ledgers, secret=secret)
        fit(task, site.answer, census := Census(), is_whole=False)
        (examples,) = site.chunks("train", {k[6:]: t for k, t in census.terms.items()})
        return (examples.targets - examples.truths).view(100, images, 100).mean(dim=1)

    task = task_for(100, is_gated=True)
    for images in (1, 4):
        assert noise(b"a", images).square().sum(0).mean().item() == pytest.approx(2, rel=0.05)
    keys = torch.arange(3000)
    draws = torch.cat([jitter(secret, keys, keys, "xyz") for secret in (b"a", b"b")], dim=1)
    torch.testing.assert_close(draws.T.cov(), torch.eye(6).double(), rtol=0, atol=0.08)
    assert torch.equal(jitter(b"a", keys[5:9], keys[5:9], "zx"), draws[5:9][:, [2, 0]])


def admission(groups, images=None):
    intake = {"slot": 0, "groups": groups, "images": images or groups}
    given = {f"labels/{name}": torch.tensor(value) for name, value in intake.items()}
    given |= {"joins": torch.ones(3, 1), "means": torch.zeros(3, 1), "scales": torch.zeros(3, 1)}
    return given | {"changed": torch.zeros(SLOTS)}


@pytest.mark.parametrize(
    ("query", "given"),
    [
        ("census", {"terms/share": torch.tensor(1 / 12)}),
        ("moments", {"class_weights": torch.eye(3)[0]}),
        ("moments", {"anything": torch.zeros(1)}),
        ("held_out_tallies", {"weight": torch.zeros(WIDTH, WIDTH)}),
        ("held_out_tallies", {"bias": torch.full([3], torch.inf)}),
        ("admit", admission(groups=4)),
        *(
            (name, {})
            for name in ("examples", "regression_examples", "left_out_logits", "__init__")
        ),
    ],
)
def test_a_site_refuses_what_its_task_and_the_runs_terms_do_not_declare(query, given):
    with pytest.raises(BadQuery):
        site_of(CLASSES, {"train": patients(4)}, Ledgers()).answer(query, given)


def test_a_server_cannot_talk_the_jitter_away_or_ask_past_the_ledger():
    site = site_of(CLASSES, {"train": patients(10)}, ledgers := Ledgers())
    assert not site.answer("moments", {"terms/labels/whole": torch.ones(SLOTS)})["gram"].any()
    site.answer("admit", admission(groups=10**12))
    assert ledgers.of("site", "labels").intakes[0].variance * 10 >= 2 / 12


def test_a_damaged_ledger_or_secret_is_named(tmp_path):
    load_or_create_secret(tmp_path)
    for name in ("secret", "a.labels.safetensors"):
        (tmp_path / "ledgers" / name).write_bytes(b"torn")
    with pytest.raises(fedssl.UsageError, match="secret is damaged"):
        load_or_create_secret(tmp_path)
    with pytest.raises(fedssl.UsageError, match=r"labels\.safetensors is damaged"):
        Ledger(tmp_path / "ledgers/a.labels.safetensors")


def test_a_labelling_loop_of_three_refits_gives_away_no_patient(train, monkeypatch, capsys):
    """It has one more patient, a rare finding, empty cells, a correction, and two images each."""

    def noting(sites, query, given, usual=SimulatedSites.answer):
        sums = usual(sites, query, given)
        received.append({name: t.clone() for name, t in sums.items()})
        return sums

    each = [write_patients(f"sites/s{site}", patients=12, images=2, seed=site) for site in range(3)]
    lines = [own[row : row + 2] for row in range(0, 24, 2) for own in each]
    ages = (60 + 15 * torch.randn(36)).round()
    cells = [[int(k == 21), k % 2, "" if k in (1, 2, 3) else int(ages[k])] for k in range(36)]
    flags = ["--data.source=sites", "--partition=Natural", "--secure_aggregation=true"]
    run, received = train(*flags, "--clients_per_round=3", "--rounds=1", "--data.classes=[]"), []
    monkeypatch.setattr(SimulatedSites, "answer", noting)
    for count, waiting in {20: 0, 21: 2, 32: 2}.items():
        cells[0][1] = int(count == 32)
        rows = [f"{line},{','.join(map(str, cells[k]))}" for k in range(count) for line in lines[k]]
        Path("labels.csv").write_text("\n".join(["file,patient,rare,common,age", *rows]))
        more = ["--data.labels=labels.csv", "--data.targets=rare:finding,common,age:number"]
        assert main(["refit", str(run), *more, f"--out={count}", "--report=false"]) == 0
        run = Path(str(count))
        assert summary(run)["classifier/waiting_labels"] == waiting
    assert "2 new or changed labels are waiting" in capsys.readouterr().out
    assert (len(table(run / "sites.csv")), summary(run)["classifier/val_groups"]) == (3, 32)

    data = fedssl.ImageData("sites", sites=True, classes=[], val_fraction=0, test_fraction=0).train
    order = [data.names.index(line.split(",")[0]) for own in lines for line in own]
    features = F.normalize(fedssl.load_encoder(run)(data.pixels[order] / 255).detach().double())
    groups, width = torch.arange(72) // 2, features.shape[1]
    grams = [sums["gram"] for sums in received if "gram" in sums]
    assert len(grams) == 3

    # By spans. The encoder rounds to float32, so they are exact only that far.
    inverse = torch.linalg.pinv(features[:64])
    for gram in differences(grams):
        members = groups[:64][(inverse.T @ gram @ inverse).diagonal() > 0.01].unique()
        assert len(members) in (0, 12, 20, 32)
    # By differences, of every vector as long as the features, each written as a mix of patients.
    vectors = [
        t.view(-1, width)
        for sums in received
        for n, t in sums.items()
        if n != "gram" and t.shape[-1:] == (width,)
    ]
    mixes = (torch.stack(differences(list(torch.cat(vectors)))) @ inverse).view(-1, 32, 2).sum(2)
    assert F.normalize(mixes[mixes.norm(dim=1) > 0.01]).abs().max() < 0.85
    # By least squares: the mix of all of them that comes closest to each patient, had one known it.
    basis = span_of(mixes.T @ mixes / mixes.square().sum())
    assert basis.shape[1] <= 8
    assert basis.norm(dim=1).max() < 0.95
    # Nor is any number that it got, or any change of one, a patient's age.
    numbers = [sums["totals"].flatten() for sums in received if "totals" in sums]
    numbers = torch.stack(differences(list(torch.cat(numbers).unique())))
    assert not torch.isin(ages[[0, 20, 21]].double(), numbers.abs()).any()
