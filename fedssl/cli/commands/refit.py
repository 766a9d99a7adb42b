"""`fedssl refit`."""

import json
from dataclasses import dataclass
from pathlib import Path

from fedssl.callbacks.model_files import Doubts
from fedssl.cli.commands.base import Command
from fedssl.cli.commands.inputs import Trained, as_trained
from fedssl.errors import UsageError
from fedssl.models import save_encoder
from fedssl.options.layers import Layer, is_set, merged
from fedssl.run.building import configure, make_run
from fedssl.storage import RunFolder

# A new class, site or kind of label must not be held to what the run had.
_NOT_KEPT = ("data.classes", "data.label_fraction", "data.keep", "data.proxy", "data.public_")
_KEPT = ("data.", "classifier.", "seed", "secure_", "wandb.mode")


@dataclass
class Refit(Command):
    """Fit a new classifier on a run's encoder, for more labels, classes or sites.

    Args:
        out: The folder of the new run.
    """

    shares = (*_KEPT, "wandb.", "partition", "probe.labels", "accelerator", "report")

    out: str | None = None

    def run(self, paths: list[str], layers: list[Layer]) -> int:
        trained, new = Trained(paths[0]), RunFolder(self.out)
        old, (encoder, classifier) = trained.folder, trained.shipped()
        new.check_unused()
        stored, typed = trained.flags or as_trained(encoder), merged(layers)
        kept = {f: v for f, v in merged([stored], _KEPT).items() if not f.startswith(_NOT_KEPT)}
        if "data.source" not in typed and (old.sites.exists() or "data.source" not in kept):
            raise UsageError(f"{paths[0]} does not say where its images are: give --data.source")
        if old.sites.exists():  # its splits stayed at the sites
            kept.pop("data.split", None)
        if is_set(kept | typed, "classifier.epsilon"):
            raise UsageError(
                "a refit cannot be private: train anew with --adapter Frozen, which is as quick, "
                "or give --classifier.epsilon null"
            )
        if stored.get("partition") == "Natural":
            kept = {"secure_aggregation": "false"} | kept | {"partition": "Natural"}
        else:
            kept |= {"partition.clients": "1", "secure_aggregation": "false"}
        kept |= {"adapter": "Frozen", "rounds": "1", "participation": "1", "keep_best": "null"}
        kept |= {"classifier.enabled": "true", "classifier.alone": "false"}
        kept["method.hidden_dim"] = "4"
        try:
            new.path.mkdir(parents=True, exist_ok=True)
            save_encoder(encoder, new.start)
        except OSError as error:
            raise UsageError(f"cannot write to {new.path} ({error}): change --out") from error
        starts = [new.start, *[old.start] * (classifier is None and old.start.exists())]
        kept["encoder"] = str(new.start)
        kept["candidates"] = json.dumps([{"encoder": str(start)} for start in starts])
        try:
            run = make_run(configure([kept, *layers, {"out": str(new.path)}]), only_classifier=True)
            if not run.classifiers:
                raise UsageError("the images have no labels of two classes: give --data.labels")
        except UsageError:
            new.start.unlink()
            raise
        run.callbacks.append(Doubts(run.classifiers[0], Path(new.path, "doubts.csv")))
        return run.train()
