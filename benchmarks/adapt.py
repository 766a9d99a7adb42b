"""The table of docs/adapt.md: `python -m benchmarks.adapt SOURCE...`."""

import runpy
import statistics
from pathlib import Path

from jsonargparse import auto_cli

from fedssl.options.layers import read_arguments
from fedssl.reporting.tables import render
from fedssl.run.building import configure, make_run
from fedssl.storage import RunFolder, RunRecord

RECIPES = {
    "LastBlocks": ["--config=configs/adapt.yaml"],
    "LoRA": ["--config=configs/adapt_lora.yaml", "--classifier.alone=false"],
}
_RIDGE_ALONE = ["--adapter=Frozen", "--classifier.self_training=0"]


def main(
    sources: list[str],
    out: str = "runs/adapt",
    seeds: tuple[int, ...] = (0, 1, 2),
    recipes: tuple[str, ...] = tuple(RECIPES),
    flags: str = "",
    tuning: bool = False,
) -> None:
    """Each seed has its own sites, labels and training.

    Args:
        sources: Labelled sets, as --data.source.
        out: The folder of the site folders and the runs.
        seeds: The seeds.
        recipes: Which to run.
        flags: More flags of train. Give other ones another `out`.
        tuning: Whether to score on held-out training images, as one must to choose settings.
    """
    columns: dict[str, list[dict[str, float]]] = {}
    for recipe in recipes:
        for seed in seeds:
            for source in sources:
                folder = Path(out, f"{Path(source).name}-{seed}{'-tuning' * tuning}")
                _deal(source, folder, seed, tuning)
                figures = _measured(folder, recipe, [*flags.split(), f"--seed={seed}"])
                columns.setdefault(f"{Path(source).name}, {recipe}", []).append(figures)
    table = [["", *columns]]
    for figure in next(iter(columns.values()))[0]:
        cells = ([each[figure] for each in runs if figure in each] for runs in columns.values())
        table.append([figure, *map(_summed_up, cells)])
    print(render(table, "markdown"))


def _deal(source: str, folder: Path, seed: int, tuning: bool) -> None:
    if not (folder / "sites").exists():
        example = runpy.run_path(str(Path(__file__).parents[1] / "examples/few_label_sites.py"))
        example["main"](source, out=str(folder / "dealt"), seed=seed, tuning=tuning)
        (folder / "dealt").rename(folder / "sites")


def _measured(folder: Path, recipe: str, more: list[str]) -> dict[str, float]:
    flags = [*RECIPES[recipe], *more]
    figures = _figures(_finished(folder, recipe, flags))
    starts = {"untouched": [], f"{recipe}-ridge": [f"--encoder={folder / recipe}"]}
    first, last = (
        100
        * _finished(folder, name, [*flags, *_RIDGE_ALONE, *start]).results["classifier/accuracy"]
        for name, start in starts.items()
    )
    return figures | {
        "No self-training: untouched": first,
        "No self-training: adapted": last,
        "No self-training: gain from adapting": last - first,
    }


def _finished(folder: Path, name: str, flags: list[str]) -> RunRecord:
    sites, run = folder / "sites", RunFolder(folder / name)
    if not (run.summary.exists() and RunRecord(run.path).is_finished):
        flags = [*flags, f"--data.source={sites}", f"--out={run.path}"]
        flags = [f"--resume={run.path}"] if run.config.exists() else flags
        config = configure(read_arguments([*flags, "--report=false", "--wandb.mode=disabled"]))
        make_run(config, measures=[config.make("classifier")]).fit()
    return RunRecord(run.path)


def _figures(run: RunRecord) -> dict[str, float]:
    first, last = 100 * run.curve("classifier/accuracy")[1][[0, -1]]
    sites = {k.removeprefix("sites/"): 100 * v for k, v in run.results.items() if "sites/" in k}
    figures = {f"A site's own test images: {kind}": sites[kind] for kind in sorted(sites)[::-1]}
    if "alone" in sites:
        figures["Gain over training alone"] = sites["federated"] - sites["alone"]
    return figures | {
        "All test images: untouched encoder, all labels": first,
        "All test images: adapted": last,
        "Gain from adapting": last - first,
        "Calibration error": 100 * run.results["classifier/calibration_error"],
        "MB a site and round, each way": run.results["comm/bytes_up"]
        / run.results["train/clients"]
        / 1e6,
    }


def _summed_up(values: list[float]) -> str:
    spread = f" ± {statistics.stdev(values):.1f}" if len(values) > 1 else ""
    return f"{statistics.fmean(values):.1f}{spread}" if values else ""


if __name__ == "__main__":
    auto_cli(main)
