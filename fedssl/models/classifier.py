"""An encoder with its head and class names, as one safetensors file that describes itself."""

import json
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import ClassVar, NamedTuple
from urllib.parse import quote, unquote

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedssl.errors import UsageError
from fedssl.models.encoders import Encoder
from fedssl.models.export import (
    CLASSIFIER_VERSION,
    describe,
    read_metadata,
    restore_encoder,
    stored_weights,
)
from fedssl.models.own_encoder import ModuleSource, supplying
from fedssl.models.sealed import load_sealed, save_sealed
from fedssl.runtime.files import CLASSIFIER_FILE
from fedssl.runtime.text import listed

_BUFFERS = ("lean", "shift", "centre", "whitening", "farthest", "sharpness")
# A finding of single images shows in a group by its strongest image, which this sharpness picks.
_STRONGEST = 100.0


class Prediction(NamedTuple):
    """A row for each image.

    Attributes:
        probabilities: Of each class or finding. The column of a number holds that number.
        choices: The place of its class, or whether it has each finding.
        unfamiliar: Whether it lies farther out than nearly all of the sites' images.
        distance: Its Mahalanobis distance from those images, as a multiple of the one beyond which
            an image is unfamiliar. It is 0 if the classifier has no such test.
    """

    logits: Tensor
    probabilities: Tensor
    choices: Tensor
    unfamiliar: Tensor
    distance: Tensor


# What stands before the names of the encoder's tensors in a classifier's file.
_ENCODER = "encoder."


class Classifier(nn.Module):
    """Maps float images in 0..1, N x C x H x W, to logits. `predict` gives more.

    The logits of a balanced classifier treat all classes as equally common, so that the largest is
    its choice. The probabilities of `predict` are calibrated to the real shares of the classes.

    Args:
        tensors: `weight` and `bias`, and perhaps `lean`, which joins the logits to decide, `shift`,
            which joins them to give probabilities, the test for unfamiliar images, and the
            `sharpness` with which a head that was fitted on groups pools them.

    Attributes:
        kind: The name by which a stored file knows its subclass.
        classes: The name of each logit's class, finding or number.
        numbers: For findings and numbers, whether each is a number. For classes it is empty.
    """

    kind: ClassVar[str] = ""

    sharpness: Tensor | None
    lean: Tensor
    shift: Tensor
    centre: Tensor | None
    whitening: Tensor
    farthest: Tensor

    def __init__(
        self,
        encoder: Encoder,
        tensors: Mapping[str, Tensor],
        classes: Sequence[str],
        numbers: Sequence[bool] = (),
    ) -> None:
        super().__init__()
        self.encoder, self.classes, self.numbers = encoder, list(classes), list(numbers)
        self.weight, self.bias = (nn.Parameter(tensors[n].float()) for n in ("weight", "bias"))
        known = {name: torch.zeros_like(self.bias) for name in ("lean", "shift")} | dict(tensors)
        for name in _BUFFERS:
            self.register_buffer(name, known[name].float() if name in known else None)

    @property
    def threshold_offset(self) -> Tensor:
        return self.lean

    def forward(self, images: Tensor) -> Tensor:
        return F.linear(F.normalize(self.encoder(images)), self.weight, self.bias)

    def predict(self, images: Tensor) -> Prediction:
        return self.predict_from_features(self.encoder(images))

    def outputs(self, images: Tensor) -> dict[str, Tensor]:
        """Returns all that its ONNX file gives, of which the first is what calling it gives."""
        return self.predict(images)._asdict()

    def predict_from_features(self, features: Tensor) -> Prediction:
        logits = F.linear(features := F.normalize(features), self.weight, self.bias)
        distance = torch.zeros_like(logits[:, 0])
        if self.centre is not None:
            squares = ((features - self.centre) @ self.whitening).square().sum(1)
            distance = (squares / self.farthest).sqrt()
        return self.predict_from_logits(logits, distance)

    def pool(self, images: Prediction) -> tuple[Prediction, Tensor]:
        """Returns one row for all these images of a group, and how much each counted for it.

        A head that was fitted on images takes their mean, or for a finding the strongest.
        """
        sharpness = self.sharpness
        if sharpness is None:
            is_finding = [not number for number in self.numbers] or [False]
            sharpness = images.logits.new_tensor(is_finding) * _STRONGEST
        together = torch.zeros_like(images.unfamiliar, dtype=torch.int64)
        logits, attention = attention_pool(images.logits, sharpness, together)
        group = self.predict_from_logits(logits, images.distance.median()[None])
        if self.numbers:  # the images that show its likeliest finding, or raise its first number
            margins = (logits + self.threshold_offset)[0].masked_fill(
                torch.tensor(self.numbers), -torch.inf
            )
            column, evidence = margins.argmax(), images.logits
        else:
            column, evidence = group.choices[0], images.logits.log_softmax(dim=1)
        is_mean = sharpness.expand(len(self.classes))[column] == 0
        return group, (evidence if is_mean else attention)[:, column]

    def predict_from_logits(self, logits: Tensor, distance: Tensor) -> Prediction:
        unfamiliar = distance > 1
        if not self.numbers:
            probabilities = (logits + self.shift).softmax(1)
            choices = (logits + self.threshold_offset).argmax(1)
            return Prediction(logits, probabilities, choices, unfamiliar, distance)
        values = logits.where(torch.tensor(self.numbers, device=logits.device), logits.sigmoid())
        return Prediction(logits, values, logits + self.threshold_offset > 0, unfamiliar, distance)

    @property
    def thresholds(self) -> dict[str, float]:
        """The probability from which each finding is called, or a class of set sensitivity."""
        is_set = [not number for number in self.numbers] or (self.threshold_offset != 0).tolist()
        leans = self.threshold_offset - self.shift
        leans = leans if self.numbers else 2 * leans - leans.sum()
        each = zip(self.classes, (-leans).sigmoid().tolist(), is_set, strict=True)
        return {name: threshold for name, threshold, applies in each if applies}

    @property
    def metadata(self) -> dict[str, str]:
        facts: dict[str, object] = {"classes": self.classes, "numbers": self.numbers}
        facts |= {"thresholds": self.thresholds}
        facts |= {
            "kind": self.kind,
            "sharpness": self.sharpness is not None and self.sharpness.tolist(),
        }
        return {name: json.dumps(value) for name, value in facts.items() if value}


def attention_pool(logits: Tensor, sharpness: Tensor, members: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each group's logits, and each image's share in them: softmax(sharpness x logit).

    Args:
        members: The place of each image's group, counting from 0.
    """
    blank = logits.new_zeros(len(members.unique()), logits.shape[1])
    scaled, places = logits * sharpness, members[:, None].expand_as(logits)
    highest = blank.scatter_reduce(0, places, scaled, "amax", include_self=False)
    attention = (scaled - highest[members]).exp()
    attention = attention / blank.index_add(0, members, attention)[members]
    return blank.index_add(0, members, attention * logits), attention


def save_classifier(classifier: Classifier, path: Path) -> None:
    metadata = describe(classifier.encoder) | classifier.metadata
    head = {n: t for n, t in classifier.state_dict().items() if not n.startswith(_ENCODER)}
    encoder = {_ENCODER + n: t for n, t in stored_weights(classifier.encoder).items()}
    save_sealed(head | encoder, path, metadata, CLASSIFIER_VERSION)


def save_own_head(head: Mapping[str, Tensor], shared: Tensor, folder: Path, site: str) -> None:
    """With the bias of the shared head, by which it knows its classifier."""
    (path := _head_file(folder, site)).parent.mkdir(parents=True, exist_ok=True)
    own = {name: head[name].float() for name in ("weight", "bias", "shift")}
    save_sealed(own | {"shared": shared.float()}, path)


def load_classifier(
    path: str | PathLike[str], site: str | None = None, encoder: ModuleSource | None = None
) -> Classifier:
    """The classifier in that file or run folder, on the CPU and in eval mode.

    Args:
        site: The name of a site whose own head it should have.
        encoder: For a run with an encoder of your own, the function that makes the module.
    """
    path = Path(path).expanduser()
    if path.is_dir() and not (path := path / CLASSIFIER_FILE).exists():
        raise UsageError(
            f"{path.parent} holds no {CLASSIFIER_FILE}: train with labels of two classes or more, "
            "on ten groups if masked, and without --privacy, or make one with fedssl refit"
        )
    metadata = read_metadata(path, CLASSIFIER_FILE)
    if "classes" not in metadata:
        raise UsageError(f"{path} is no classifier: give a run's folder, or its {CLASSIFIER_FILE}")
    tensors = load_sealed(path)
    of_encoder = [name for name in tensors if name.startswith(_ENCODER)]
    weights = {name.removeprefix(_ENCODER): tensors.pop(name) for name in of_encoder}
    with supplying(encoder):
        restored = restore_encoder(path, metadata, weights)
    if site is not None:
        tensors |= _own_head(path.parent, site, tensors["bias"])
    names = json.loads(metadata["classes"]), json.loads(metadata.get("numbers", "[]"))
    classifier = _class_for(path, json.loads(metadata.get("kind", '""')))(restored, tensors, *names)
    classifier.load_state_dict(classifier.state_dict() | tensors)
    return classifier.eval()


def _class_for(path: Path, kind: str) -> type[Classifier]:
    """A file names only a shipped class, so loading it imports nothing else."""
    # They import this file.
    from fedssl.models.detector import Detector
    from fedssl.models.segmenter import Segmenter

    known = {cls.kind: cls for cls in (Classifier, Segmenter, Detector)}
    if kind not in known:
        raise UsageError(f"{path} holds a model of {kind!a}, which is not known: upgrade fedssl")
    return known[kind]


def _head_file(folder: Path, site: str) -> Path:
    return folder / "heads" / f"{quote(site, safe='', errors='surrogateescape')}.safetensors"


def _own_head(folder: Path, site: str, shared: Tensor) -> dict[str, Tensor]:
    if not (path := _head_file(folder, site)).exists():
        known = sorted(unquote(file.stem) for file in path.parent.glob("*.safetensors"))
        names = listed(known, 10)
        remedy = f"give one of {names}" if known else "drop it, or give the site's results"
        raise UsageError(f"--site {site} has no head in {folder}: {remedy}")
    if not torch.equal((own := load_sealed(path)).pop("shared"), shared):
        raise UsageError(f"{path} was made for another round's classifier: drop --site")
    return own
