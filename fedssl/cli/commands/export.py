"""`fedssl export`: writes a run's models in forms that need no fedssl."""

import json
import textwrap
from dataclasses import dataclass
from pathlib import Path

from fedssl.cli.commands.base import open_output
from fedssl.cli.commands.inputs import ModelCommand, StoredModel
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
        model = StoredModel(paths[0])
        encoder, classifier = model.load()
        out = Path(self.out or model.model_folder / "export").expanduser()
        encoder_file, backbone_file = out / "encoder.onnx", out / "backbone.safetensors"
        classifier_file, loading_code = out / "classifier.onnx", portable.constructor(encoder)
        preprocessing = {encoder_file.name: portable.preprocessing(encoder, True)}
        if loading_code:
            preprocessing[backbone_file.name] = portable.preprocessing(encoder, False)
        if classifier:
            preprocessing[classifier_file.name] = preprocessing[encoder_file.name] | {
                "classes": classifier.classes
            }
            if classifier.thresholds:
                preprocessing[classifier_file.name]["thresholds"] = classifier.thresholds
        with open_output(out / "preprocessing.json") as file:
            print(f"Converting the encoder to {encoder_file.name}.", flush=True)
            encoder_gap = portable.write_onnx(encoder, encoder_file)
            if loading_code:
                portable.write_backbone(encoder, backbone_file)
            if classifier:
                print(f"Converting the classifier to {classifier_file.name}.", flush=True)
                gap = portable.write_onnx(classifier, classifier_file)
                print(f"{classifier_file}: onnxruntime's outputs match torch's to {gap:.0e}.")
            for stale in {backbone_file, classifier_file} - {out / name for name in preprocessing}:
                stale.unlink(missing_ok=True)  # another model's
                portable.weights_file(stale).unlink(missing_ok=True)
            file.write(json.dumps(preprocessing, indent=2).encode() + b"\n")
        print(f"{encoder_file}: onnxruntime's features match torch's to {encoder_gap:.0e}.")
        if (large := portable.weights_file(encoder_file)).exists():
            print(f"Its weights are in {large}: keep each .data file beside its model.")
        if loading_code:
            lines = ["from safetensors.torch import load_file", *loading_code]
            lines.append(f"model.load_state_dict(load_file({str(backbone_file)!r}))")
            print(
                f"{backbone_file} loads with:", textwrap.indent("\n".join(lines), "    "), sep="\n"
            )
        else:
            print(f"{encoder.architecture} is no model of torchvision or timm, so that is all.")
        print(f"{out / 'preprocessing.json'} says how to prepare images, as does each file.")
