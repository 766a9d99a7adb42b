"""`fedssl refit`: fits a new head on a run's encoder. `run/refitting.py` does the fitting.

A run may have several encoders, such as the pretrained one that it began with and the one that it
trained. All are copied into the new folder as `--candidates`, and the refit keeps the one on which
the head has the least cross-validated loss.
"""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

from fedssl.cli.commands.inputs import ModelCommand, StoredModel, reading_flags
from fedssl.errors import UsageError
from fedssl.models import Encoder, load_encoder, save_encoder
from fedssl.options.layers import Implied, Layer, is_set, merged
from fedssl.run.building import configure
from fedssl.run.idle import refuse_idle_flags, remarks_on_flags
from fedssl.run.refitting import Earlier, file_name_of, frozen_name_in, refit
from fedssl.runtime.text import printable
from fedssl.storage import RunFolder


@dataclass
class Refit(ModelCommand):
    """Fit a new classifier on a run's encoder, for more labels, classes or sites.

    Args:
        out: The folder of the new run.
    """

    shares = (
        *("data.", "classifier.", "task", "seed", "secure_", "partition", "probe.labels"),
        *("wandb.", "accelerator", "devices", "report"),
    )

    out: str | None = None

    def run(self, paths: list[str], layers: list[Layer]) -> None:
        """Copies the run's encoders into the new folder, notes their origin, and fits the head."""
        model, new = StoredModel(paths[0]), RunFolder(self.out)
        encoder, classifier = model.load()
        new.check_unused()
        base_flags = _flags_from_run(model, encoder, merged(layers))
        # Nothing in the folder is touched before it is this process's alone.
        with new.claimed():
            new.check_unused()
            try:
                encoder_files = _copy_encoders(model, encoder, new)
                refitted = str(model.path.resolve()) if classifier else None
                Earlier(refitted, frozen_name_in(model.folder) if model.flags else None).write(new)
            except OSError as error:
                raise UsageError(f"cannot write to {new.path} ({error}): change --out") from error
            base_flags["encoder"] = str(new.start)
            base_flags["candidates"] = json.dumps([{"encoder": str(f)} for f in encoder_files])
            try:
                config = configure([Implied(base_flags), *layers, Implied(out=str(new.path))])
                refuse_idle_flags([config])
                for remark in remarks_on_flags(config):
                    print(printable(remark))
                if config["secure_aggregation"] and model.flags:
                    new.share_site_ledgers(model.folder)
                refit(config, new, classifier.classes if classifier else ())
            except UsageError:
                if not new.config.exists():
                    new.discard_refit()
                raise


def _flags_from_run(model: StoredModel, encoder: Encoder, typed: Layer) -> Layer:
    """Returns the refit's default flags, which the user's own flags (`typed`) later override.

    They take the settings of the data and the head from the old run, and freeze the encoder.
    """
    flags, was_deployed = (
        model.inherited_flags or reading_flags(encoder),
        model.folder.sites.exists(),
    )
    if "data.source" not in typed and (was_deployed or "data.source" not in flags):
        raise UsageError(f"{model.name} does not say where its images are: give --data.source")
    if was_deployed:  # its splits stayed at the sites
        flags.pop("data.split", None)
    if is_set(flags | typed, "classifier.epsilon"):
        raise UsageError(
            "a refit cannot be private: train anew with --adapter Frozen, which is as quick, "
            "or give --classifier.epsilon null"
        )
    has_real_sites = model.flags.get("partition") == "Natural"
    flags |= {"partition": "Natural"} if has_real_sites else {"partition.clients": "1"}
    flags |= {"adapter": "Frozen", "rounds": "1", "keep_best": "null", "classifier.enabled": "true"}
    return flags


def _copy_encoders(model: StoredModel, shipped: Encoder, new: RunFolder) -> list[Path]:
    """Writes each distinct candidate encoder into the new folder, and returns the files.

    The first is `shipped`, the encoder of the model that is being refitted. The others are the one
    that its run began with, the one that the run trained, and any that an earlier refit did not
    choose.
    """
    old, files = model.folder, {file_name_of(shipped): new.start}
    save_encoder(shipped, new.start)
    others = [old.start, *sorted(old.other_encoders.glob("*.safetensors"))]
    if model.path == old.path:  # and not its best/ or one of its files
        others.append(old.encoder)
    for file in filter(Path.exists, others if model.flags else ()):
        if (name := file_name_of(load_encoder(file))) not in files:
            new.other_encoders.mkdir(exist_ok=True)
            files[name] = shutil.copyfile(file, new.other_encoders / name)
    return list(files.values())
