"""`fedssl inspect`: shows how the flags of `train` would read the data and share it out."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from lightning.pytorch import Trainer

from fedssl.callbacks.report_samples import samples_of_data
from fedssl.cli.commands.base import Command, write_output
from fedssl.cli.commands.inputs import read_and_partition
from fedssl.data import Assignment, ImageData, ImageSet
from fedssl.data.transforms import views_for
from fedssl.errors import Diverged, UsageError
from fedssl.evaluation.fairness import label_skew
from fedssl.options.layers import Layer
from fedssl.reporting import pictures
from fedssl.reporting.drawing import as_file, styled
from fedssl.reporting.tables import render
from fedssl.run.building import configure
from fedssl.run.config import Config
from fedssl.run.describe import describe_data
from fedssl.run.hardware import Hardware
from fedssl.run.parts import make_parts
from fedssl.runtime.seeding import seeded

_MOST_ROWS, _MOST_CLIENTS = 20, 10
# Some algorithms have nothing of their own to send before the second round.
_ROUNDS = 2
# With these, every client of a trial round replies, after hardly any work.
_REHEARSAL = {
    **{"batch_size": 4, "local_steps": 1, "precision": "32", "compile": False},
    **{"dropout": 0.0, "stragglers": 0.0, "faulty": 0.0, "participation": None},
}


@dataclass
class Inspect(Command):
    """Show what was understood of the data, before any training.

    Args:
        out: The folder for the pictures.
        traffic: Whether to predict the bytes of a round, which builds the model and tries it.
    """

    paths = ""
    shares = ("",)

    out: str = "runs/inspect"
    traffic: bool = True

    def run(self, paths: list[str], layers: list[Layer]) -> None:
        config = configure(layers)
        views = config.make("views")
        data, assignment = read_and_partition(config)
        print(*describe_data(data, config["data.source"]), sep="\n")
        print(f"\n{render(_target_table(data) if data.targets else _class_table(data))}\n")
        print(*_describe_clients(data, assignment, config["partition"]), sep="\n")
        if data.train.has_labels and not assignment.is_natural and _classes_are_folders(data):
            print("If the top folders are sites and no classes, add --partition Natural.")
        if data.has_pictures:
            views = views_for(views, data)
        shown = samples_of_data(data, assignment, assignment.apply(data.train.pixels), views)
        with styled():
            drawings = (
                [pictures.images_per_client, pictures.views]
                if data.has_pictures
                else [pictures.images_per_client]
            )
            for draw in drawings:
                figure, path = draw(shown), Path(self.out).expanduser() / f"{draw.__name__}.png"
                assert figure is not None
                write_output(path, as_file(figure, "png"))
                print(f"Picture: {path}")
        if self.traffic and not config["centralized"]:
            print(_describe_traffic(config, data, len(assignment.members)))


def _describe_traffic(config: Config, data: ImageData, clients: int) -> str:
    """Returns a line on what a client receives and sends in a round, or on why that is unknown."""
    if config.origin.pretrained:  # the shapes are the same without a download
        config = config.completed_by(make_parts(config)).with_values({"pretrained": False})
    try:
        down, up = _bytes_per_client(config, data, clients)
    except (UsageError, Diverged) as refusal:
        return f"The traffic is unknown, as training would stop: {refusal}"
    return (
        f"In a round, each of its clients receives {down / 1e6:.4g} MB and sends {up / 1e6:.4g} MB."
    )


def _bytes_per_client(config: Config, data: ImageData, clients: int) -> tuple[float, float]:
    """Returns the bytes that one client receives and sends in a round, from two tiny rounds."""
    with seeded(config["seed"], "constructors"):
        parts = make_parts(config)
        parts["partition"].clients = clients
        cohort = min(config["clients_per_round"] or _MOST_CLIENTS, _MOST_CLIENTS, clients)
        parts |= _REHEARSAL | {"data": data, "clients_per_round": cohort}
        federation = config.make("federation", **parts)
    sent = {"comm/bytes_down": 0.0, "comm/bytes_up": 0.0}

    def note(trainer: Trainer, _: object) -> None:
        if trained := float(trainer.callback_metrics["train/clients"]):  # privacy may sample none
            sent.update({name: float(trainer.callback_metrics[name]) / trained for name in sent})

    Hardware(accelerator="cpu").rehearse(federation, _ROUNDS, note)
    return sent["comm/bytes_down"], sent["comm/bytes_up"]


def _class_table(data: ImageData) -> list[list[str]]:
    """Returns how many images of each split have each class, or no label."""
    names = [*(["(with a mask)"] if data.has_masks else data.classes), "(no label)"]
    splits = [_labels(data, split) % len(names) for split in (data.train, data.val, data.test)]
    counts = np.stack([np.bincount(labels, minlength=len(names)) for labels in splits], axis=1)
    rows = [[name, *map(str, row)] for name, row in zip(names, counts, strict=True) if row.any()]
    return _shorten([["Class", "Training", "Validation", "Test"], *rows])


def _labels(data: ImageData, split: ImageSet) -> np.ndarray:
    """Returns each image's class index, or -1 without a label. Any mask counts as class 0."""
    if data.has_masks and split.values is not None:
        return -split.values[:, 0].isnan().long().numpy()
    return split.labels.numpy()


def _target_table(data: ImageData) -> list[list[str]]:
    """Returns how many images of each split have each finding, or have a value of each number."""
    rows = [["Target", "Training", "Validation", "Test"]]
    for column, target in enumerate(data.targets):
        rows.append([target.name])
        for split in (data.train, data.val, data.test):
            assert split.values is not None
            values = split.values[:, column]
            known, present = int(values.isfinite().sum()), int((values == 1).sum())
            rows[-1].append(f"{known} values" if target.is_number else f"{present} of {known}")
    return _shorten(rows)


def _describe_clients(data: ImageData, assignment: Assignment, partition: str) -> Iterator[str]:
    """Yields the clients' sizes and label skew, and for real sites a table of them."""
    held = [_labels(data, data.train)[rows] for rows in assignment.members]
    sizes = list(map(len, held))
    yield f"{len(held)} {partition} clients of {min(sizes)} to {max(sizes)} training images."
    if len(data.classes) > 1 and data.train.has_labels:
        yield (
            f"Label skew {label_skew(held):.2f}: the share of a client's labels that would have to "
            "change for it to match the whole."
        )
    if assignment.is_natural:
        rows = [
            [name, str(len(own)), str((own >= 0).sum()), str(len(np.unique(own[own >= 0])))]
            for name, own in zip(data.site_names, held, strict=True)
        ]
        yield f"\n{render(_shorten([['Site', 'Training', 'Labelled', 'Classes'], *rows]))}\n"


def _classes_are_folders(data: ImageData) -> bool:
    """Returns whether the labels come from the names of folders, judged by one labelled image."""
    first = int(data.train.labels.argmax())
    return data.classes[data.train.labels[first]] in Path(data.train.names[first]).parent.parts


def _shorten(table: list[list[str]]) -> list[list[str]]:
    """Returns a long table's first rows and its last, with a count of those between."""
    if len(table) <= _MOST_ROWS + 2:
        return table
    gap = [f"({len(table) - _MOST_ROWS - 1} more)", *[""] * (len(table[0]) - 1)]
    return [*table[:_MOST_ROWS], gap, table[-1]]
