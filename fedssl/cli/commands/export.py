"""`fedssl export`."""

import json
import textwrap
from dataclasses import dataclass
from pathlib import Path

from fedssl.cli.commands.base import Command, output
from fedssl.models import load_encoder, portable
from fedssl.options.layers import Layer


@dataclass
class Export(Command):
    """Write the encoder as ONNX and, where the architecture is theirs, for torchvision or timm.

    Args:
        out: The folder; by default export/ beside the encoder.
    """

    out: str | None = None

    def run(self, paths: list[str], layers: list[Layer]) -> None:
        run, encoder = Path(paths[0]).expanduser(), load_encoder(paths[0])
        out = Path(self.out or (run if run.is_dir() else run.parent) / "export").expanduser()
        onnx, weights = out / "encoder.onnx", out / "backbone.safetensors"
        code = portable.constructor(encoder)
        files = {onnx: True} | ({weights: False} if code else {})
        steps = {
            file.name: portable.preprocessing(encoder, inside) for file, inside in files.items()
        }
        with output(out / "preprocessing.json") as file:
            error = portable.write_onnx(encoder, onnx)
            if code:
                portable.write_backbone(encoder, weights)
            file.write(json.dumps(steps, indent=2).encode() + b"\n")
        print(f"{onnx}: onnxruntime's features match torch's to {error:.0e}.")
        if code:
            lines = ["from safetensors.torch import load_file", *code]
            lines.append(f"model.load_state_dict(load_file({str(weights)!r}))")
            print(f"{weights} loads with:", textwrap.indent("\n".join(lines), "    "), sep="\n")
        else:
            print(f"{encoder.architecture} is no model of torchvision or timm, so that is all.")
        print(f"{out / 'preprocessing.json'} says how to prepare images, as does each file.")
