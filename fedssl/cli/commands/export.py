"""`fedssl export`."""

import json
import textwrap
from dataclasses import dataclass
from pathlib import Path

from fedssl.cli.commands.base import output
from fedssl.cli.commands.inputs import ModelCommand, Trained
from fedssl.models import portable
from fedssl.options.layers import Layer


@dataclass
class Export(ModelCommand):
    """Write the encoder and classifier as ONNX, and the encoder for torchvision or timm.

    Args:
        out: The folder; by default export/ beside the encoder.
    """

    out: str | None = None

    def run(self, paths: list[str], layers: list[Layer]) -> None:
        run = Trained(paths[0])
        encoder, classifier = run.shipped()
        out = Path(self.out or run.beside / "export").expanduser()
        onnx, weights = out / "encoder.onnx", out / "backbone.safetensors"
        labelling, code = out / "classifier.onnx", portable.constructor(encoder)
        steps = {onnx.name: portable.preprocessing(encoder, True)}
        if code:
            steps[weights.name] = portable.preprocessing(encoder, False)
        if classifier:
            steps[labelling.name] = steps[onnx.name] | {"classes": classifier.classes}
            if classifier.thresholds:
                steps[labelling.name]["thresholds"] = classifier.thresholds
        with output(out / "preprocessing.json") as file:
            print(f"Converting the encoder to {onnx.name}.", flush=True)
            error = portable.write_onnx(encoder, onnx)
            if code:
                portable.write_backbone(encoder, weights)
            if classifier:
                print(f"Converting the classifier to {labelling.name}.", flush=True)
                gap = portable.write_onnx(classifier, labelling)
                print(f"{labelling}: onnxruntime's outputs match torch's to {gap:.0e}.")
            for stale in {weights, labelling} - {out / name for name in steps}:
                stale.unlink(missing_ok=True)  # another model's
                portable.weights_file(stale).unlink(missing_ok=True)
            file.write(json.dumps(steps, indent=2).encode() + b"\n")
        print(f"{onnx}: onnxruntime's features match torch's to {error:.0e}.")
        if (large := portable.weights_file(onnx)).exists():
            print(f"Its weights are in {large}: keep each .data file beside its model.")
        if code:
            lines = ["from safetensors.torch import load_file", *code]
            lines.append(f"model.load_state_dict(load_file({str(weights)!r}))")
            print(f"{weights} loads with:", textwrap.indent("\n".join(lines), "    "), sep="\n")
        else:
            print(f"{encoder.architecture} is no model of torchvision or timm, so that is all.")
        print(f"{out / 'preprocessing.json'} says how to prepare images, as does each file.")
