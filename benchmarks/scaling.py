"""Time per client fit and peak memory at ten times the size: `python -m benchmarks.scaling`."""

import statistics
import sys
import tempfile
from pathlib import Path

from jsonargparse import auto_cli

from benchmarks.processes import print_table, run_watched
from fedssl.storage import RunFolder

_BASE = {"partition.clients": 1000, "clients_per_round": 10, "rounds": 40}
# Every fit is one step on 4 images, so the work is the same at any size and mostly overhead.
_FIXED = [
    *("--encoder=small_cnn", "--method.hidden_dim=256", "--method.projection_dim=64"),
    *("--batch_size=4", "--local_steps=1", "--data.val_fraction=0", "--wandb.mode=offline"),
    *("--eval_every=100000", "--probe.labels=500", "--rank.images=500", "--report=false"),
]


def measure(source: str, method: str, sizes: dict[str, int]) -> tuple[float, float]:
    """Milliseconds per client fit, and peak MiB."""
    with tempfile.TemporaryDirectory() as out:
        flags = [f"--{name}={value}" for name, value in sizes.items()]
        flags += [f"--data.source={source}", f"--method={method}", f"--out={out}"]
        finished = run_watched([sys.executable, "train.py", *_FIXED, *flags])
        rounds = [row["time/round_s"] for row in RunFolder(Path(out)).metrics.read()[1:]]
    return 1000 * statistics.median(rounds) / sizes["clients_per_round"], finished.peak_mib


def main(source: str, passes: int = 3) -> None:
    """Print each cost, and its ratio to the base run's.

    Args:
        source: At least 40,000 training images, as for --data.source.
        passes: How often all runs are made in turn. The median counts.
    """
    cases = {"base": _BASE} | {f"10x {name}": _BASE | {name: 10 * _BASE[name]} for name in _BASE}
    table = []
    for method in ("SimCLR", "BYOL"):
        runs = [[measure(source, method, sizes) for sizes in cases.values()] for _ in range(passes)]
        medians = [
            [*map(statistics.median, zip(*case, strict=True))] for case in zip(*runs, strict=True)
        ]
        for name, costs in zip(cases, medians, strict=True):
            cells = [
                f"{c:.1f} ({c / base:.2f}x)" for c, base in zip(costs, medians[0], strict=True)
            ]
            table.append([method, name, *cells])
    print_table(["Method", "Run", "ms a client fit", "Peak MiB"], table)


if __name__ == "__main__":
    auto_cli(main)
