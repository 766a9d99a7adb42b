"""`fedssl refit`."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

from fedssl.cli.commands.inputs import ModelCommand, Trained, as_trained
from fedssl.errors import UsageError
from fedssl.models import Encoder, load_encoder, save_encoder
from fedssl.options.layers import Implied, Layer, is_set, merged
from fedssl.run.building import configure
from fedssl.run.idle import refuse_idle_flags, remarks_on_flags
from fedssl.run.refitting import Earlier, file_name_of, frozen_name_in, refit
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
        trained, new = Trained(paths[0]), RunFolder(self.out)
        old, (encoder, classifier) = trained.folder, trained.shipped()
        new.check_unused()
        kept, typed = trained.inherited_flags or as_trained(encoder), merged(layers)
        if "data.source" not in typed and (old.sites.exists() or "data.source" not in kept):
            raise UsageError(f"{paths[0]} does not say where its images are: give --data.source")
        if old.sites.exists():  # its splits stayed at the sites
            kept.pop("data.split", None)
        if is_set(kept | typed, "classifier.epsilon"):
            raise UsageError(
                "a refit cannot be private: train anew with --adapter Frozen, which is as quick, "
                "or give --classifier.epsilon null"
            )
        if trained.flags.get("partition") == "Natural":
            kept["partition"] = "Natural"
        else:
            kept["partition.clients"] = "1"
        kept |= {"adapter": "Frozen", "rounds": "1", "keep_best": "null"}
        kept |= {"classifier.enabled": "true"}
        kept["encoder"] = str(new.start)
        # Nothing in the folder is touched before it is this process's alone.
        with new.claimed():
            new.check_unused()
            try:
                starts = _keep_choices(trained, encoder, new)
                model = str(trained.path.resolve()) if classifier else None
                Earlier(model, frozen_name_in(old) if trained.flags else None).write(new)
            except OSError as error:
                raise UsageError(f"cannot write to {new.path} ({error}): change --out") from error
            kept["candidates"] = json.dumps([{"encoder": str(start)} for start in starts])
            try:
                config = configure([Implied(kept), *layers, Implied(out=str(new.path))])
                refuse_idle_flags([config])
                print(*(f"{remark}\n" for remark in remarks_on_flags(config)), sep="", end="")
                if config["secure_aggregation"] and trained.flags:
                    new.share_site_ledgers(old)
                refit(config, new, classifier.classes if classifier else ())
            except UsageError:
                if not new.config.exists():
                    new.discard_refit()
                raise


def _keep_choices(trained: Trained, shipped: Encoder, new: RunFolder) -> list[Path]:
    """Writes each encoder that the labels choose among into the new folder, and returns the files.

    Those are the shipped one, the frozen one that the run began with, the run's adapted one, and
    any that an earlier refit passed over.
    """
    old, files = trained.folder, {file_name_of(shipped): new.start}
    save_encoder(shipped, new.start)
    others = [old.start, *sorted(old.other_encoders.glob("*.safetensors"))]
    others += [old.encoder] * (trained.path == old.path)
    for file in filter(Path.exists, others if trained.flags else ()):
        if (name := file_name_of(load_encoder(file))) not in files:
            new.other_encoders.mkdir(exist_ok=True)
            files[name] = shutil.copyfile(file, new.other_encoders / name)
    return list(files.values())
