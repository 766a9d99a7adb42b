import os
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import ROOT, identical, long, rows, saved_weights, summary

import fedssl
from fedssl.callbacks import saver
from fedssl.cli import main

SCHEDULED = ["--rounds=4", "--eval_every=3", "--schedule=cosine", "--server.schedule=cosine"]

# Sends its own process a signal from inside a client's step, so the moment is not left to chance.
SIGNALLED = """
import os, fedssl
from fedssl.callbacks import saver

saver._WORK_PER_SAVE = float(os.environ.get("WORK_PER_SAVE", 50))

class Signalled(fedssl.SimCLR):
    def loss(self, batch):
        if self.progress.done == 2 and "SIGNAL" in os.environ:
            os.kill(os.getpid(), int(os.environ.pop("SIGNAL")))
        return super().loss(batch)
"""
CRAMPED = """
import resource, sys
from fedssl.cli import main

resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
sys.exit(main(["train", *sys.argv[1:]]))
"""


def resume(*flags, run="run"):
    assert main(["train", f"--resume={run}", *flags]) == 0


def assert_same_run(run, whole):
    assert identical(saved_weights(run), saved_weights(whole))
    assert rows(run, timed=False) == rows(whole, timed=False)
    # The code differs where a subclass caused the interruption.
    aside = {"time/round_s": 0, "total/seconds": 0, "code": 0}
    assert summary(run) | aside == summary(whole) | aside


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        "--method.user_verification=1 --method.temperature_schedule=cosine --partition=JointShift",
        "--method=SimSiam --norm=batch --server=FedYogi",
        "--precision=16 --local_steps=4 --method.temperature=0.01",
        "--centralized --momentum=0.9 --warmup=2 --method.temperature_schedule=linear",
        *long(
            "--method=KernelInfoNCE --method.temperature_schedule=learned --server=FedAvgM "
            "--lr=0.01",
            "--method=SpectralCL --server=FedAdagrad --precision=bf16",
            "--centralized --optimizer=adam --lr=0.001 --precision=16 --local_steps=1",
        ),
    ],
)
def test_a_run_in_three_parts_equals_the_whole(train, flags):
    whole = train(*SCHEDULED, *flags.split(), out="whole")
    run = train(*SCHEDULED, *flags.split(), "--stop_after=1")
    assert summary(run)["round"] == 1
    resume("--stop_after=2")
    assert summary(run)["round"] == 2
    resume()
    assert_same_run(run, whole)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--centralized"]])
def test_a_finished_run_without_schedules_can_be_extended(train, flags):
    whole, run = (
        train("--rounds=4", "--eval_every=2", *flags, out="whole"),
        train("--eval_every=2", *flags),
    )
    resume("--rounds=4")
    assert_same_run(run, whole)


def test_a_duration_stops_the_run_and_is_not_inherited(train, capsys):
    run = train("--rounds=3", "--stop_after=0.001s")
    assert summary(run)["round"] == 1
    assert "--resume run" in capsys.readouterr().out
    resume()
    assert summary(run)["round"] == 3


@pytest.mark.parametrize(
    ("number", "work_per_save", "flags", "saved_round"),
    [
        (signal.SIGTERM, "1e9", [], 3),  # unsaved rounds: finishes this one
        (signal.SIGTERM, "0", [], 2),  # all saved: leaves at once
        (signal.SIGINT, "1e9", ["--centralized"], 3),
        (signal.SIGINT, "0", [], 2),
        (signal.SIGKILL, "1e9", [], 0),
    ],
)
def test_a_signal_loses_nothing(
    train, tiny, forks, monkeypatch, number, work_per_save, flags, saved_round
):
    Path("signalled.py").write_text(SIGNALLED)
    monkeypatch.setattr(sys, "path", list(sys.path))
    command = [sys.executable, ROOT / "train.py", *tiny, *SCHEDULED, *flags, "--out=my run"]
    environment = os.environ | {"SIGNAL": str(int(number)), "WORK_PER_SAVE": work_per_save}
    stopped = subprocess.run(
        [*command, "--method=signalled.Signalled"],
        env=environment,
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert stopped.stderr == ""
    assert torch.load("my run/last.ckpt", weights_only=True)["round"] == saved_round
    if number == signal.SIGKILL:
        assert len(rows("my run")) == 3
    else:
        assert stopped.returncode == 128 + number
        assert shlex.split(stopped.stdout.split("To go on: ")[1])[2:4] == ["--resume", "my run"]
    resume(run="my run")
    assert_same_run("my run", train(*SCHEDULED, *flags, out="whole"))


def test_a_crash_while_saving_leaves_the_previous_checkpoint_whole(train, monkeypatch):
    run = train("--stop_after=1")
    before = (run / "last.ckpt").read_bytes()

    def half_written(checkpoint, file):
        file.write(b"half")
        raise OSError("disk full")

    monkeypatch.setattr(torch, "save", half_written)
    with pytest.raises(OSError, match="disk full"):
        resume()
    assert (run / "last.ckpt").read_bytes() == before


def test_slow_saves_still_come_within_the_longest_gap(train, monkeypatch):
    monkeypatch.setattr(saver, "_WORK_PER_SAVE", 1e9)
    monkeypatch.setattr(saver, "_LONGEST_GAP_S", 0)
    saved, save = [], torch.save
    monkeypatch.setattr(torch, "save", lambda c, file: saved.append(c["round"]) or save(c, file))
    train("--rounds=3")
    assert saved == [0, 1, 2, 3]


def test_a_run_killed_before_its_first_checkpoint_starts_again(train):
    whole = train(out="whole")
    Path("run").mkdir()
    shutil.copy(whole / "config.yaml", "run")
    resume()
    assert_same_run("run", whole)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--lr=0.5", "--lr cannot change"),
        ("--seed=1", "--seed cannot change"),
        ("--server=FedAvg", "--server cannot change"),
        ("--rounds=9", "--schedule cosine"),
        ("--stop_after=1", "not past round 2"),
        ("--out=elsewhere", "--out"),
    ],
)
def test_changes_that_would_alter_the_run_are_refused(train, refused, flag, words):
    run = train(*SCHEDULED, "--stop_after=2")
    before = (run / "config.yaml").read_text()
    assert words in refused("--resume=run", flag)
    assert (run / "config.yaml").read_text() == before


def test_data_may_move_but_not_change(train, image_folder, refused):
    train("--stop_after=1")
    for copy in ("moved", "changed"):
        shutil.copytree(image_folder, copy)
    shutil.copy("changed/class0/0.png", "changed/class0/1.png")
    assert "not the ones" in refused("--resume=run", "--data.source=changed")
    resume("--data.source=moved", "--eval_every=1")


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("sprung"),)


def test_bad_checkpoints_are_refused_and_run_no_code(train, refused):
    path = train("--stop_after=1") / "last.ckpt"
    whole, checkpoint = path.read_bytes(), torch.load(path)
    for content in (whole[: len(whole) // 2], b"", b"text"):
        path.write_bytes(content)
        assert "last.ckpt is damaged" in refused("--resume=run")
    torch.save(checkpoint | {"trap": Trap()}, path)
    assert "last.ckpt" in refused("--resume=run")
    assert not Path("sprung").exists()
    torch.save(checkpoint | {"format_version": 99}, path)
    assert "upgrade fedssl" in refused("--resume=run")
    path.unlink()
    assert "last.ckpt is missing" in refused("--resume=run")


def test_a_checkpoint_with_a_hole_in_it_is_refused(train, refused):
    path = train("--stop_after=1") / "last.ckpt"
    content = bytearray(path.read_bytes())
    content[len(content) // 2 : len(content) // 2 + 4096] = bytes(4096)
    path.write_bytes(content)
    torch.load(path)  # which sees nothing wrong
    assert "last.ckpt is damaged" in refused("--resume=run")


@pytest.mark.parametrize(
    ("lines", "lost"), [(0, "3 of its rows, from round 0"), (2, "2 of its rows, from round 1")]
)
def test_lost_rows_of_the_metrics_get_a_notice(train, capsys, lines, lost):
    table = train("--rounds=4", "--stop_after=2") / "metrics.csv"
    table.write_text("".join(table.read_text().splitlines(keepends=True)[:lines]))
    if not lines:
        table.unlink()
    capsys.readouterr()
    resume()
    printed = capsys.readouterr().out
    assert f"lacks {lost} to 2" in printed
    assert ("first values are from round 3" in printed) == (not lines)


@pytest.mark.slow
@pytest.mark.parametrize("checkpoint_has_metrics", [True, False])
def test_early_stopping_between_evaluations_resumes_as_it_would_have_gone_on(
    train, capsys, checkpoint_has_metrics
):
    flags = ["--rounds=20", "--eval_every=50", "--callbacks+=EarlyStopping"]
    flags += ["--callbacks.monitor=probe/val_accuracy", "--callbacks.mode=max"]
    whole, run = train(*flags, out="whole"), train(*flags, "--stop_after=2")
    if not checkpoint_has_metrics:
        checkpoint = torch.load(run / "last.ckpt")
        del checkpoint["metrics"]
        torch.save(checkpoint | {"format_version": 1}, run / "last.ckpt")
    capsys.readouterr()
    resume()
    printed = capsys.readouterr().out
    assert "Stopped early at round 4. EarlyStopping: Monitored metric probe/val_accuracy" in printed
    assert "--resume" not in printed
    assert_same_run(run, whole)


def test_a_full_disk_gets_one_line_and_the_run_goes_on_once_there_is_room(train, forks):
    run = train("--rounds=3", "--stop_after=1", "--report=true")
    Path("cramped.py").write_text(CRAMPED)
    command = [sys.executable, "cramped.py", "--resume=run"]
    stopped = subprocess.run(command, capture_output=True, text=True)
    (line,) = stopped.stderr.splitlines()
    assert (stopped.returncode, "cannot write run/" in line, "make room" in line) == (1, True, True)
    assert "Round 1 is saved. To go on" in stopped.stdout
    resume()
    assert_same_run(run, train("--rounds=3", "--report=true", out="whole"))


class Greedy(fedssl.SimCLR):
    error = None

    def loss(self, batch):
        if self.error and self.progress.done == 2:
            self.error()
        return super().loss(batch)


def on_cuda():
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


@pytest.mark.slow
@pytest.mark.parametrize("error", [on_cuda, lambda: torch.empty(2**60, dtype=torch.uint8)])
def test_running_out_of_memory_gets_one_line_and_keeps_the_last_round(
    train, monkeypatch, capsys, error
):
    monkeypatch.setattr(saver, "_WORK_PER_SAVE", 0)
    monkeypatch.setattr(Greedy, "error", staticmethod(error))
    run = train("--method=test_resume.Greedy", "--rounds=4", status=1)
    printed = capsys.readouterr()
    (line,) = printed.err.splitlines()
    assert "out of memory: lower --batch_size" in line
    assert "Round 2 is saved" in printed.out
    monkeypatch.setattr(Greedy, "error", None)
    resume()
    assert_same_run(run, train("--rounds=4", out="whole"))
