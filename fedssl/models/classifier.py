"""An encoder with its head and class names, as one safetensors file that describes itself."""

import json
from collections.abc import Sequence
from os import PathLike
from pathlib import Path

import torch.nn.functional as F
from torch import Tensor, nn

from fedssl.errors import UsageError
from fedssl.models.adapters.lora import merged
from fedssl.models.encoders import Encoder
from fedssl.models.export import blank_encoder, describe, read_metadata
from fedssl.models.sealed import load_sealed, save_sealed
from fedssl.runtime.files import CLASSIFIER_FILE


class Classifier(nn.Module):
    """Maps float images in 0..1, N x C x H x W, to logits whose softmax is calibrated.

    Attributes:
        classes: The name of each logit's class.
    """

    def __init__(
        self, encoder: Encoder, weight: Tensor, bias: Tensor, classes: Sequence[str]
    ) -> None:
        super().__init__()
        self.encoder, self.classes = encoder, list(classes)
        self.weight, self.bias = nn.Parameter(weight.float()), nn.Parameter(bias.float())

    def forward(self, images: Tensor) -> Tensor:
        return F.linear(F.normalize(self.encoder(images)), self.weight, self.bias)


def save_classifier(classifier: Classifier, path: Path) -> None:
    metadata = describe(classifier.encoder) | {"classes": json.dumps(classifier.classes)}
    save_sealed(merged(classifier.state_dict()), path, metadata)


def load_classifier(path: str | PathLike[str]) -> Classifier:
    """The classifier in that file or run folder, on the CPU and in eval mode."""
    path = Path(path).expanduser()
    if path.is_dir() and not (path := path / CLASSIFIER_FILE).exists():
        raise UsageError(
            f"{path.parent} holds no {CLASSIFIER_FILE}: train with labels of two classes or more, "
            "and without --privacy. --encoder RUN --adapter Frozen only fits the head"
        )
    metadata = read_metadata(path, CLASSIFIER_FILE)
    if "classes" not in metadata:
        raise UsageError(f"{path} is no classifier: give a run's folder, or its {CLASSIFIER_FILE}")
    encoder, weights = blank_encoder(path, metadata), load_sealed(path)
    classes = json.loads(metadata["classes"])
    classifier = Classifier(encoder, weights["weight"], weights["bias"], classes)
    classifier.load_state_dict(weights)
    return classifier.eval()
