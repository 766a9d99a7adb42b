"""`fedssl export`."""

import json
import textwrap
from dataclasses import dataclass
from pathlib import Path

from fedssl.cli.commands.base import Command, output
from fedssl.models import load_encoder, portable
from fedssl.models.classifier import load_classifier
from fedssl.models.export import read_metadata
from fedssl.options.layers import Layer
from fedssl.runtime.files import CLASSIFIER_FILE, ENCODER_FILE


@dataclass
class Export(Command):
    """Write the encoder and classifier as ONNX, and the encoder for torchvision or timm.

    Args:
        out: The folder; by default export/ beside the encoder.
    """

    out: str | None = None

    def run(self, paths: list[str], layers: list[Layer]) -> None:
        run = Path(paths[0]).expanduser()
        is_classifier = run.is_file() and "classes" in read_metadata(run, ENCODER_FILE)
        classifier = (
            load_classifier(run) if is_classifier or (run / CLASSIFIER_FILE).exists() else None
        )
        encoder = classifier.encoder if classifier and is_classifier else load_encoder(run)
        out = Path(self.out or (run if run.is_dir() else run.parent) / "export").expanduser()
        onnx, weights = out / "encoder.onnx", out / "backbone.safetensors"
        code = portable.constructor(encoder)
        files = {onnx: True} | ({weights: False} if code else {})
        steps = {
            file.name: portable.preprocessing(encoder, inside) for file, inside in files.items()
        }
        labelling = out / "classifier.onnx"
        if classifier:
            steps[labelling.name] = steps[onnx.name] | {"classes": classifier.classes}
        with output(out / "preprocessing.json") as file:
            error = portable.write_onnx(encoder, onnx)
            if code:
                portable.write_backbone(encoder, weights)
            if classifier:
                gap = portable.write_classifier_onnx(classifier, labelling)
                print(f"{labelling}: onnxruntime's logits match torch's to {gap:.0e}.")
            for stale in {weights, labelling} - {out / name for name in steps}:
                stale.unlink(missing_ok=True)  # another model's
            file.write(json.dumps(steps, indent=2).encode() + b"\n")
        print(f"{onnx}: onnxruntime's features match torch's to {error:.0e}.")
        if code:
            lines = ["from safetensors.torch import load_file", *code]
            lines.append(f"model.load_state_dict(load_file({str(weights)!r}))")
            print(f"{weights} loads with:", textwrap.indent("\n".join(lines), "    "), sep="\n")
        else:
            print(f"{encoder.architecture} is no model of torchvision or timm, so that is all.")
        print(f"{out / 'preprocessing.json'} says how to prepare images, as does each file.")
