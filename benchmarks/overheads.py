"""The share of a run that measuring and saving take: `python -m benchmarks.overheads FLAGS`.

It times one round, one evaluation and one save of the run that `train.py FLAGS` would make.
"""

import io
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from benchmarks.processes import print_table
from fedssl import cli
from fedssl.callbacks import KNN, EffectiveRank, LinearProbe, Measure
from fedssl.callbacks.saver import Saver
from fedssl.storage import RunRecord

_EVALUATION = (LinearProbe, KNN, EffectiveRank)


def main(flags: list[str]) -> None:
    seconds: dict[type, float] = {}

    def timed(function: Callable[..., None]) -> Callable[..., None]:
        def call(callback: Any, *arguments: Any) -> None:
            started = time.perf_counter()
            function(callback, *arguments)
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            seconds[type(callback)] = time.perf_counter() - started

        return call

    with (
        tempfile.TemporaryDirectory() as out,
        redirect_stdout(io.StringIO()),
        mock.patch.object(Measure, "run", timed(Measure.run)),
        mock.patch.object(Saver, "_save", timed(Saver._save)),
    ):
        own = ["--stop_after=1", "--wandb.mode=disabled", f"--out={out}"]
        if status := cli.main(["train", *flags, *own]):
            sys.exit(status)
        run = RunRecord(Path(out))
        rounds, round_s = run.config["rounds"], run.summary["time/round_s"]
        evaluations = 1 + -(-rounds // run.config["eval_every"])
    save_s = seconds.pop(Saver)
    evaluation_s = sum(s for measure, s in seconds.items() if measure in _EVALUATION)
    parts = {
        "Round": (round_s, rounds),
        "Probe, kNN and rank": (evaluation_s, evaluations),
        "Diagnostics and the report's samples": (sum(seconds.values()) - evaluation_s, evaluations),
        "Checkpoint, if after every round": (save_s, rounds),
    }
    total = sum(each * times for each, times in parts.values())
    table = [[name, f"{s:.1f}", f"{n:,}", f"{s * n / total:.2%}"] for name, (s, n) in parts.items()]
    print_table(["Part", "s each", "Times", "Share of the run"], table)


if __name__ == "__main__":
    main(sys.argv[1:])
