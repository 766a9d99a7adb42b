"""`fedssl distil`: trains a small student to give the features of a run's model, its teacher."""

import json
from dataclasses import dataclass

from fedssl.cli.commands.inputs import ModelCommand, StoredModel
from fedssl.errors import UsageError
from fedssl.models import student
from fedssl.models.classifier import load_classifier
from fedssl.options.layers import Implied, Layer, is_set, merged, read_with_includes, shipped_config
from fedssl.options.sizes import height_and_width
from fedssl.reporting.tables import render
from fedssl.run.building import configure, make_run
from fedssl.storage import RunFolder, RunRecord

# The number of clients if the teacher's run had only one, as a run from `fedssl refit` has.
_CLIENTS = 5
# The name and format of each metric in the closing table.
_COMPARED = {
    "classifier/accuracy": ("test accuracy", ".1%"),
    "classifier/auroc": ("test AUROC", ".3f"),
    "classifier/mean_error": ("test mean error", ".4g"),
}


@dataclass
class Distil(ModelCommand):
    """Train a small model on the sites' images to give what a run's model gives.

    Args:
        out: The folder of the new run.
    """

    shares = (
        *("data.", "classifier.", "partition", "probe.labels", "task", "seed", "secure_"),
        *("rounds", "batch_size", "clients_per_round", "eval_every", "stop_after"),
        *("method.", "server", "views.", "wandb.", "accelerator", "devices", "precision", "report"),
    )

    out: str | None = None

    def run(self, paths: list[str], layers: list[Layer]) -> int:
        teacher, new = StoredModel(paths[0]), RunFolder(self.out)
        new.check_unused()
        recipe = read_with_includes(shipped_config("configs/distil.yaml"))
        defaults = [*recipe, _flags_from_teacher(teacher, merged(recipe))]
        config = configure([*map(Implied, defaults), *layers, Implied(out=str(new.path))])
        # The sites must add the same secret noise to a label as they did in the teacher's run.
        if config["secure_aggregation"]:
            with new.claimed():
                new.share_site_ledgers(teacher.folder)
        try:
            run = make_run(config)
        except UsageError:
            new.discard_refit()
            raise
        status = run.train()
        if new.summary.exists() and new.classifier.exists():
            print(render(_side_by_side(teacher, new)))
        return status


def _flags_from_teacher(teacher: StoredModel, recipe: Layer) -> Layer:
    """Returns the flags that read the run's images and labels, and make its model the teacher.

    `recipe` has the flags of `configs/distil.yaml`. A run that cannot be distilled is refused.
    """
    if not (teacher.path.is_dir() and teacher.flags):
        raise UsageError(f"{teacher.name} is no run: give the folder of a run, or its best/")
    if teacher.folder.sites.exists():
        raise UsageError(
            f"the images of {teacher.name} are at its sites: run the deployment with --config "
            f"configs/distil.yaml --encoder {teacher.name}"
        )
    if is_set(teacher.flags, "classifier.epsilon"):
        raise UsageError(
            f"a student would learn from the images of {teacher.name} outside its privacy budget: "
            "distil a run without --classifier.epsilon"
        )
    model, summary = load_classifier(teacher.path), RunRecord(teacher.folder.path).summary
    if model.kind:
        raise UsageError(
            f"{teacher.name} finds {model.kind} in patches, and a student learns only features of "
            "whole images: distil a run with classes, findings or numbers"
        )
    if not model.encoder.takes_pictures:
        raise UsageError(
            f"{teacher.name} was trained on arrays, and the student is a CNN for pictures: distil "
            "a run on pictures"
        )
    # The student has the teacher's clients and labels, but the recipe's way of fitting a head.
    same_labels = ("probe.labels", "data.label_fraction", "data.labels_by", "data.classes")
    flags = teacher.inherited_flags | merged([teacher.flags], ("partition", *same_labels))
    flags |= merged([recipe], ("classifier.",))
    if flags.get("partition.clients") == "1" and flags.get("partition") != "Natural":
        flags["partition.clients"] = str(_CLIENTS)
    flags["method.label_weight"] = "0"
    flags["encoder"] = str(teacher.path)
    # The student shrinks its input anyway, and small views are quicker to make.
    side = min(height_and_width(model.encoder.image_size))
    flags["views.first_scale"] = str(min(max(2 * student.SIDE / side, 0.25), 1))
    if not model.numbers:
        flags["data.classes"] = json.dumps(model.classes)
    if summary.get("classifier/turned_views"):  # so rotating an image does not change its class
        flags |= {"views.flip": "0.5", "views.turn": "1"}
    return flags


def _side_by_side(teacher: StoredModel, new: RunFolder) -> list[list[str]]:
    """Returns a table of the teacher's and the student's sizes and test scores."""
    summaries = [RunRecord(folder.path).summary for folder in (teacher.folder, new)]
    files = teacher.model_folder / new.classifier.name, new.classifier
    table = [["", "teacher", "student"], ["MB", *(f"{f.stat().st_size / 1e6:.1f}" for f in files)]]
    for metric, (name, style) in _COMPARED.items():
        is_last_round = teacher.model_folder == teacher.folder.path
        if is_last_round and all(summary.get(metric) is not None for summary in summaries):
            table.append([name, *(format(summary[metric], style) for summary in summaries)])
    return table
