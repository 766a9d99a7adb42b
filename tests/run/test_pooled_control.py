"""`--centralized` differs from a federation only in who holds the images."""

import torch
import yaml
from helpers import identical, rows, saved_weights

from fedssl.cli import main
from fedssl.storage import RunRecord

POOLED = ["--centralized", "--local_steps=1", "--rounds=3"]


def test_one_step_a_round_is_the_servers_optimiser_on_the_cohorts_batch(train):
    run = train(*POOLED, "--server=FedAvgM", "--server.momentum=0.8")
    assert [row["train/images"] for row in rows(run)[1:]] == [16] * 3
    assert "comm/bytes_up" not in rows(run)[-1]
    plain = ["--server=FedAvg", "--clients_per_round=1", "--batch_size=16", "--momentum=0.8"]
    torch.testing.assert_close(saved_weights(run), saved_weights(train(*POOLED, *plain, out="b")))


def test_the_servers_state_is_resumed(train):
    train(*POOLED, "--server=FedMuon", "--stop_after=2")
    assert main(["train", "--resume=run"]) == 0
    whole = train(*POOLED, "--server=FedMuon", out="whole")
    assert identical(saved_weights("run"), saved_weights(whole))


def test_a_pooled_run_of_format_3_goes_on_without_a_server(train):
    run = train(*POOLED, "--server=FedAvg", "--stop_after=1")
    stored = yaml.safe_load((run / "config.yaml").read_text())
    stored |= {"format_version": 3, "server": {"class_path": "FedAdam", "lr": 0.001, "eps": 1e-8}}
    (run / "config.yaml").write_text(yaml.safe_dump(stored))
    assert RunRecord(run).config["server"] == "FedAvg"
    assert main(["train", "--resume=run"]) == 0
    whole = train(*POOLED, "--server=FedAvg", out="whole")
    assert identical(saved_weights(run), saved_weights(whole))
