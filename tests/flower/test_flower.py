"""The two Flower apps, joined by a grid in this process."""

import shutil
from pathlib import Path

import pytest
import tifffile
import torch
from grid import FLAGS, Grid, deploy, facts, simulate
from helpers import identical, rows, saved_weights, summary, write_classes

import fedssl
from fedssl.flower.link import Link, Rules
from fedssl.flower.server import serve
from fedssl.flower.wire import Payload
from fedssl.models import Encoder, save_encoder

pytestmark = pytest.mark.usefixtures("sites", "unmeasured")


@pytest.mark.parametrize(
    "flags",
    [
        "--method.user_verification=1 --data.label_fraction=0.5 --norm=batch --server=FedAdam",
        "--method.user_verification=1 --method.user_vectors=learned",
        "--method=VICReg --method.statistics=cohort --local_steps=1 --views.first_scale=0.5",
        "--method=ISogCLR --algorithm=Scaffold --dropout=0.3",
        "--method.user_verification=1 --method.user_vectors=cohort --clients_per_round=3",
        "--precision=16 --method.temperature=0.002 --local_steps=2 --encoder=tiny_cnn",
        "--method=BYOL --algorithm=FedEMA --data.keep=0.7 --data.keep_by=random",
        "--method=SharedSpectral --algorithm=FedSC",
        "--method=MetadataMoCo --algorithm=FedMoCo --method.queue_size=40",
        "--method=AlignedSimCLR --algorithm=FeatARC",
        "--method=ClusterPrediction --algorithm=Orchestra --algorithm.server_steps=2",
        "--method=Consistency --algorithm=SemiFed --algorithm.every=2 --data.label_fraction=0.5",
        "--encoder=start.safetensors --method=BYOL",
        "--compression=TopK --norm=batch",
        "--algorithm=Median --participation=1 --faulty=0.3 --fault=noisy --fault_scale=0.5 "
        "--stragglers=0.5 --local_steps=2 --image_budget=100",
        "--method=BYOL --participation=1 --faulty=0.3 --fault=nonfinite --drop_nonfinite",
        "--encoder=start.safetensors --method=BYOL --adapter=LoRA",
    ],
)
@pytest.mark.usefixtures("agreed_moments")
def test_a_deployment_equals_its_simulation(sites, flags):
    save_encoder(Encoder("tiny_cnn", "batch", 16, [0.1] * 3, [0.9] * 3), "start.safetensors")
    deployed, simulated = deploy(sites, *flags.split()), simulate(*flags.split())
    torch.testing.assert_close(
        saved_weights(deployed), saved_weights(simulated), rtol=1e-4, atol=1e-5
    )
    names = ("train/images", "train/loss", "comm/bytes_up", "comm/bytes_down")
    ours, theirs = (
        {n: [row[n] for row in rows(run) if n in row] for n in names}
        for run in (deployed, simulated)
    )
    for name in names:
        assert ours[name] == pytest.approx(theirs[name], rel=1e-4)
        assert max(ours[name]) > 0
    # What really came back over the wire is the oracle for the counts.
    replies = [Payload.unpack(reply.content) for reply in sites.replies]
    visits = [reply for reply in replies if "logged" in reply.facts]
    tensors = [t for reply in visits for t in [*reply.weights.values(), *reply.extras.values()]]
    assert sum(ours["comm/bytes_up"]) == pytest.approx(sum(t.nbytes for t in tensors), rel=1e-6)
    sent = [
        t
        for payload in sites.sent("train")
        for t in [*payload.weights.values(), *payload.extras.values()]
    ]
    if "--dropout" not in flags:  # which stands for a site that got its message and then failed
        assert sum(ours["comm/bytes_down"]) == pytest.approx(sum(t.nbytes for t in sent), rel=1e-6)
    assert sum(ours["train/images"]) == sum(reply.facts["images"] for reply in visits)
    assert any(t.float().abs().max() > 1e-3 for reply in visits for t in reply.weights.values())


def test_frozen_tensors_reach_each_site_once_and_again_if_it_lost_them(sites):
    def forgetting(envelope):
        if (facts(envelope).get("done"), facts(envelope).get("client")) == (1, 1):
            next(Path.home().glob(".cache/fedssl/sites/*-1/frozen.safetensors")).unlink()
            sites.workers.clear()
        return False

    sites.is_late = forgetting
    deploy(sites, "--adapter=LastBlocks", "--clients_per_round=3", "--data.classes=[]")
    carried = [(p.facts["done"], p.facts["client"]) for p in sites.sent("train") if p.frozen]
    assert not any(p.frozen.keys() & p.weights.keys() for p in sites.sent("train"))
    assert carried == [(0, 0), (0, 1), (0, 2), (2, 1)]


def test_a_resumed_server_takes_the_sites_back_to_its_checkpoint(sites):
    flags = ["--method=BYOL", "--clients_per_round=3", "--rounds=4"]
    whole = deploy(sites, *flags, out="whole")
    deploy(sites, *flags, "--stop_after=2")

    def dies(envelope):
        if envelope.metadata.message_type == "train":
            raise ConnectionError

    sites.is_lost = dies  # after a site has trained round 3 and saved its state
    with pytest.raises(ConnectionError):
        deploy(sites, "--resume=deployed")
    resumed = deploy(Grid("site2", "site10", "site1"), "--resume=deployed")
    assert identical(saved_weights(resumed), saved_weights(whole))
    folders = Path.home().glob(".cache/fedssl/sites/*")
    assert {len(list(own.glob("client*"))) for own in folders} == {2}


@pytest.mark.usefixtures("agreed_moments")
def test_the_weights_travel_once_a_round_even_to_a_site_that_restarts_in_between(sites):
    sites.is_late = lambda envelope: sites.workers.clear()
    flags = ["--method.user_verification=1", "--local_steps=1", "--clients_per_round=3"]
    deployed = deploy(sites, *flags, "--rounds=2")
    assert [bool(payload.weights) for payload in sites.sent("train")] == ([1] * 3 + [0] * 3) * 2
    torch.testing.assert_close(*map(saved_weights, (deployed, simulate(*flags, "--rounds=2"))))


@pytest.mark.usefixtures("agreed_moments")
def test_weights_that_a_site_has_stored_keep_their_order_so_that_norms_round_alike(sites):
    deploy(sites, "--method.user_verification=1", "--local_steps=1", "--rounds=1")
    assert list(sites.received("train")[-1].weights) == list(sites.sent("train")[0].weights)


@pytest.mark.usefixtures("agreed_moments")
def test_a_site_that_misses_the_statistics_sits_the_round_out(sites):
    sites.is_lost = lambda e: (
        (facts(e).get("task"), facts(e).get("client"))
        == (
            "cohort statistics",
            0,
        )
    )
    run = deploy(sites, "--method.user_verification=1", "--clients_per_round=3", "--rounds=1")
    assert [p.facts["client"] for p in sites.sent("train") if p.facts["task"] == "visit"] == [1, 2]
    assert rows(run)[-1]["train/clients"] == 2


def test_a_site_that_is_lost_drops_out_and_comes_back_under_a_new_id(sites, capsys):
    grid = sites

    def restarts_in_round_two(envelope):
        if is_lost := facts(envelope).get("done") == 1 and facts(envelope)["client"] == 0:
            grid.start("site1")
        return is_lost

    grid.is_lost = restarts_in_round_two
    run = deploy(grid, "--method=BYOL", "--clients_per_round=3")
    assert [row["train/clients"] for row in rows(run)[-3:]] == [3, 2, 3]
    assert "Round 2 goes on without site1." in capsys.readouterr().out


def test_a_site_whose_images_changed_is_left_out_and_sends_no_file_name(sites, capsys):
    deploy(sites, "--clients_per_round=3", "--stop_after=1")
    Path("sites/site1/class0/0.png").unlink()
    Path("sites/site2/patient-name.png").write_bytes(b"torn")
    run = deploy(sites, "--resume=deployed")
    assert rows(run)[-1]["train/clients"] == 1
    reasons = {reply.error.reason for reply in sites.replies if reply.has_error()}
    assert reasons == {f"{kind}: see the site's own log" for kind in ("UsageError", "Corrupt")}


def test_only_what_the_guide_lists_leaves_a_site(sites):
    run = deploy(sites, "--method=BYOL", '--data.classes=["class1", "class2"]')
    payloads = [Payload.unpack(reply.content) for reply in sites.replies]
    assert {name for payload in payloads for name in payload.facts} == {
        *("name", "version", "images", "range", "weight", "logged")
    }
    assert not any(payload.extras for payload in payloads)
    sent = {f"method.{name}" for payload in payloads for name in payload.weights}
    assert sent == {name for name in saved_weights(run) if not name.startswith("method.target")}


@pytest.mark.parametrize(
    ("flag", "named"),
    [
        ("--config=configs/baselines/fedca.yaml", "--algorithm FedCA"),
        ("--config=configs/baselines/hetero_ssfl.yaml", "--algorithm HeteroSSFL"),
        ("--algorithm=Alone", "--algorithm Alone"),
        ("--config=configs/baselines/cbafed.yaml", "--data.labels_by client"),
        ("--centralized=true", "--centralized"),
        ("--partition=IID", "--partition IID"),
        ("--callbacks+=LinearProbe", "--callbacks LinearProbe"),
        ("--data.image_size=null", "--data.image_size"),
    ],
)
def test_what_cannot_be_carried_is_refused_by_name_before_any_message(sites, flag, named):
    with pytest.raises(fedssl.UsageError, match=named):
        deploy(sites, flag)
    assert not sites.replies
    assert not Path("deployed").exists()


def test_an_algorithm_that_does_not_declare_what_the_sites_run_is_told_to(sites, monkeypatch):
    monkeypatch.setattr("fedssl.baselines.FedSC.site_tasks", ("visit",))
    with pytest.raises(fedssl.UsageError, match=r"report .* name it in the class's site_tasks"):
        deploy(sites, "--method=SharedSpectral", "--algorithm=FedSC")


def test_missing_misnamed_and_broken_sites_are_named():
    with pytest.raises(fedssl.UsageError, match="1 of 2 sites are connected"):
        serve(FLAGS, Link(Grid("site1"), Rules(sites=2, timeout=0.01)))
    with pytest.raises(fedssl.UsageError, match="share a name"):
        deploy(Grid("site1", "site1"))
    with pytest.raises(fedssl.UsageError, match="only 1 of 2 sites could start"):
        deploy(Grid("site1", "nowhere"))
    with pytest.raises(fedssl.UsageError, match="every site failed"):
        deploy(Grid("nowhere"))


def test_the_run_stops_once_every_site_has_failed_and_can_go_on(sites):
    deploy(sites, "--rounds=20", "--stop_after=1")
    sites.is_lost = lambda envelope: envelope.metadata.message_type == "train"
    with pytest.raises(fedssl.UsageError, match="every site failed"):
        deploy(sites, "--resume=deployed")
    assert summary("deployed")["round"] < 10


def test_a_site_with_splits_of_its_own_changes_no_other(sites):
    Path("sites/site1").rename("own")
    shutil.copytree("own", "sites/site1/train")
    write_classes(Path("sites/site1/test"), classes=3, per_class=2, seed=9)
    torch.testing.assert_close(saved_weights(deploy(sites)), saved_weights(simulate()))


def test_sites_agree_on_one_range_for_their_bands():
    for name, high in [("dim", 1000), ("bright", 3000)]:
        (folder := Path("sites", name)).mkdir()
        for number in range(8):
            values = torch.arange(16 * 16 * 5).view(16, 16, 5).roll(number) % 2 * high
            tifffile.imwrite(folder / f"{number}.tif", values.short().numpy())
    deployed = deploy(Grid("dim", "bright"), "--data.channels=5", "--rounds=1")
    assert fedssl.load_encoder(deployed).reading == {
        "channels": 5,
        "fit": "stretch",
        "range": [0, 3000],
    }
    for name in ("site1", "site2", "site10"):
        shutil.rmtree(Path("sites", name))
    simulated = simulate("--data.channels=5", "--rounds=1")
    torch.testing.assert_close(
        saved_weights(deployed), saved_weights(simulated), rtol=1e-4, atol=1e-5
    )
