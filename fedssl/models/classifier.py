"""The model that a run delivers: an encoder with a linear head, and the file that holds both.

The file is one safetensors file whose metadata describes the encoder and names the classes. A
site's *own head*, the shared one personalised for that site, is a small file beside it.

A head predicts either classes, of which an image has exactly one, or any mix of findings and
numbers. A finding is a label that is present or absent by itself, as in multi-label classification,
and a number is a regression target.
"""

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
    file_metadata,
    read_metadata,
    restore_encoder,
    stored_weights,
)
from fedssl.models.own_encoder import ModuleSource, supplying
from fedssl.models.sealed import load_sealed, save_sealed
from fedssl.runtime.files import CLASSIFIER_FILE
from fedssl.runtime.text import listed
from fedssl.storage.migrations.model_files import CLASSIFIER_VERSION

# The name under which files and messages hold a head's threshold offset.
THRESHOLD_OFFSET = "lean"
_BUFFERS = (THRESHOLD_OFFSET, "shift", "centre", "whitening", "farthest", "sharpness")
# In a classifier's file, the names of the encoder's tensors start with this.
_ENCODER = "encoder."
# Attention of this sharpness picks, in effect, the one image with the highest logit.
_MAX_POOLING_SHARPNESS = 100.0


class Prediction(NamedTuple):
    """What a `Classifier` says about N images, for its C classes, findings or numbers.

    Attributes:
        logits: The N x C outputs of the head.
        probabilities: The N x C probabilities of the classes or findings. A number's column holds
            that number.
        choices: The N indices of the chosen classes. For findings it is N x C booleans, in which a
            number's column means nothing.
        unfamiliar: N booleans, true where an image lies farther out than nearly all of the sites'
            images.
        distance: Each image's Mahalanobis distance from those images, scaled so that above 1 is
            unfamiliar. It is 0 if the classifier has no such test.
    """

    logits: Tensor
    probabilities: Tensor
    choices: Tensor
    unfamiliar: Tensor
    distance: Tensor


class Classifier(nn.Module):
    """An encoder with a linear head on its features, which are first scaled to unit length.

    Calling it maps N x channels x H x W floats in 0..1 to N x C logits, and `predict` also gives
    probabilities and choices. Get one from `fedssl.load_classifier`.

    If the head was fitted with balanced class weights, its logits treat all classes as equally
    common. The probabilities of `predict` are calibrated to the real shares of the classes, so the
    chosen class need not be the most probable one.

    Args:
        encoder: The network that gives the N x D features.
        tensors: The head's C x D `weight` and its `bias`, and optionally any of the buffers below.
        classes: The name of each output's class, finding or number.
        numbers: For findings and numbers, whether each output is a number. For classes it is empty.

    Attributes:
        kind: The name by which a stored file knows a subclass.
        lean: The stored name of `threshold_offset`.
        shift: The C values that are added to the logits to give probabilities for the real shares
            of the classes.
        centre: The mean of the sites' features, or None if there is no test for unfamiliar images.
        whitening: The D x D matrix that whitens centred features for that test.
        farthest: The squared whitened distance above which an image is unfamiliar.
        sharpness: For a head that was fitted on whole groups, the C inverse temperatures of the
            attention with which `pool` combines a group's images. Otherwise it is None.

    Example:
        >>> import torch
        >>> from fedssl.models import Encoder
        >>> from fedssl.models.classifier import Classifier
        >>> encoder = Encoder("tiny_cnn", image_size=16).eval()
        >>> images = torch.rand(5, 3, 16, 16)
        >>> weight = torch.zeros(2, encoder(images).shape[1])
        >>> head = {"weight": weight, "bias": torch.tensor([0.0, 1.0])}
        >>> Classifier(encoder, head, ["cat", "dog"]).predict(images).choices
        tensor([1, 1, 1, 1, 1])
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
        defaults = {name: torch.zeros_like(self.bias) for name in (THRESHOLD_OFFSET, "shift")}
        buffers = defaults | dict(tensors)
        for name in _BUFFERS:
            self.register_buffer(name, buffers[name].float() if name in buffers else None)

    @property
    def threshold_offset(self) -> Tensor:
        """The C values that are added to the logits before a class or finding is chosen."""
        return self.lean

    def forward(self, images: Tensor) -> Tensor:
        return F.linear(F.normalize(self.encoder(images)), self.weight, self.bias)

    def predict(self, images: Tensor) -> Prediction:
        """Returns the prediction for N x channels x H x W floats in 0..1."""
        return self.predict_from_features(self.encoder(images))

    def outputs(self, images: Tensor) -> dict[str, Tensor]:
        """Returns the exported ONNX model's named outputs. The first is that of `forward`."""
        return self.predict(images)._asdict()

    def predict_from_features(self, features: Tensor) -> Prediction:
        """Returns the prediction for N x D features that the encoder has already given."""
        features = F.normalize(features)
        logits = F.linear(features, self.weight, self.bias)
        distance = torch.zeros_like(logits[:, 0])
        if self.centre is not None:
            squares = ((features - self.centre) @ self.whitening).square().sum(1)
            distance = (squares / self.farthest).sqrt()
        return self.predict_from_logits(logits, distance)

    def pool(self, images: Prediction) -> tuple[Prediction, Tensor]:
        """Combines the predictions for all images of one group, such as a patient, into one.

        A head that was fitted on groups uses its attention. One that was fitted on images takes the
        mean of their logits, or for a finding the highest.

        Returns:
            A prediction with one row, and a value for each image that is higher the more the image
                counted for it. That is for the chosen class, the likeliest finding or the first
                number.
        """
        sharpness = self.sharpness
        if sharpness is None:
            is_finding = [not is_number for is_number in self.numbers] or [False]
            sharpness = images.logits.new_tensor(is_finding) * _MAX_POOLING_SHARPNESS
        one_group = torch.zeros_like(images.unfamiliar, dtype=torch.int64)
        logits, attention = attention_pool(images.logits, sharpness, one_group)
        group = self.predict_from_logits(logits, images.distance.median()[None])

        if self.numbers:
            margins = logits[0] + self.threshold_offset
            column = margins.masked_fill(torch.tensor(self.numbers), -torch.inf).argmax()
            evidence = images.logits
        else:
            column, evidence = group.choices[0], images.logits.log_softmax(dim=1)
        # A mean attends to all images equally, so they are ranked by their own outputs instead.
        is_mean = sharpness.expand(len(self.classes))[column] == 0
        return group, (evidence if is_mean else attention)[:, column]

    def predict_from_logits(self, logits: Tensor, distance: Tensor) -> Prediction:
        """Returns the prediction for N x C logits, and N distances on the scale of `Prediction`."""
        unfamiliar = distance > 1
        if not self.numbers:
            probabilities = (logits + self.shift).softmax(1)
            choices = (logits + self.threshold_offset).argmax(1)
            return Prediction(logits, probabilities, choices, unfamiliar, distance)
        values = logits.where(torch.tensor(self.numbers, device=logits.device), logits.sigmoid())
        return Prediction(logits, values, logits + self.threshold_offset > 0, unfamiliar, distance)

    @property
    def thresholds(self) -> dict[str, float]:
        """The probability above which each finding is predicted as present, by its name.

        For classes it is empty, unless there are two and the threshold of one was set to reach a
        given sensitivity.
        """
        offsets = self.threshold_offset - self.shift
        if self.numbers:
            has_threshold = [not is_number for is_number in self.numbers]
        else:
            has_threshold = (self.threshold_offset != 0).tolist()
            offsets = 2 * offsets - offsets.sum()  # each of two classes' offset less the other's
        rows = zip(self.classes, (-offsets).sigmoid().tolist(), has_threshold, strict=True)
        return {name: threshold for name, threshold, applies in rows if applies}

    @property
    def metadata(self) -> dict[str, str]:
        """What a safetensors or ONNX file says of the head, as JSON, without empty values."""
        values = {
            "classes": self.classes,
            "numbers": self.numbers,
            "thresholds": self.thresholds,
            "kind": self.kind,
            "sharpness": None if self.sharpness is None else self.sharpness.tolist(),
        }
        return {name: json.dumps(value) for name, value in values.items() if value}


def attention_pool(
    logits: Tensor, sharpness: Tensor, group_of_row: Tensor
) -> tuple[Tensor, Tensor]:
    """Averages the logits within each group, weighted by softmax(sharpness * logit).

    Args:
        logits: The N x C logits of the images.
        sharpness: A factor for each of the C outputs. With 0 the result is the plain mean.
        group_of_row: Each image's group, numbered from 0 without gaps.

    Returns:
        The groups x C pooled logits, and the N x C attention, which adds up to 1 in each group.
    """
    zeros = logits.new_zeros(len(group_of_row.unique()), logits.shape[1])
    scaled, index = logits * sharpness, group_of_row[:, None].expand_as(logits)
    highest = zeros.scatter_reduce(0, index, scaled, "amax", include_self=False)
    attention = (scaled - highest[group_of_row]).exp()
    attention = attention / zeros.index_add(0, group_of_row, attention)[group_of_row]
    return zeros.index_add(0, group_of_row, attention * logits), attention


def save_classifier(classifier: Classifier, path: Path) -> None:
    """Writes the encoder, the head and their description to a safetensors file with a checksum."""
    metadata = file_metadata(classifier.encoder) | classifier.metadata
    head = {n: t for n, t in classifier.state_dict().items() if not n.startswith(_ENCODER)}
    encoder = {_ENCODER + n: t for n, t in stored_weights(classifier.encoder).items()}
    save_sealed(head | encoder, path, metadata, CLASSIFIER_VERSION)


def save_own_head(head: Mapping[str, Tensor], shared_bias: Tensor, folder: Path, site: str) -> None:
    """Writes a site's own head to `folder/heads/SITE.safetensors`.

    The shared head's bias is stored with it, to tell which classifier it belongs to.
    """
    path = _head_file(folder, site)
    path.parent.mkdir(parents=True, exist_ok=True)
    tensors = {name: head[name].float() for name in ("weight", "bias", "shift")}
    save_sealed(tensors | {"shared": shared_bias.float()}, path)


def load_classifier(
    path: str | PathLike[str], site: str | None = None, encoder: ModuleSource | None = None
) -> Classifier:
    """Returns a run's classifier, on the CPU and in eval mode.

    A run on masks gives a `Segmenter`, and one on defects a `Detector`.

    Args:
        path: A run folder, or a `classifier.safetensors` file.
        site: The name of a site, to get that site's own head in place of the shared one.
        encoder: For a run with an encoder of your own, the function that makes the module.

    Example:
        ```python
        classifier = fedssl.load_classifier("runs/mine")
        prediction = classifier.predict(images)  # N x 3 x H x W floats in 0..1
        names = [classifier.classes[choice] for choice in prediction.choices]
        ```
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
        tensors |= _load_own_head(path.parent, site, tensors["bias"])
    classes = json.loads(metadata["classes"])
    if kind := json.loads(metadata.get("kind", '""')):
        classifier = _subclass_for(path, kind)(restored, tensors, classes)
    else:
        numbers = json.loads(metadata.get("numbers", "[]"))
        classifier = Classifier(restored, tensors, classes, numbers)
    classifier.load_state_dict(classifier.state_dict() | tensors)
    return classifier.eval()


def _subclass_for(path: Path, kind: str) -> type[Classifier]:
    """Returns fedssl's own class of this `kind`. A file can never make it import any other code."""
    # They import this file.
    from fedssl.models.detector import Detector
    from fedssl.models.segmenter import Segmenter

    subclasses = {cls.kind: cls for cls in (Segmenter, Detector)}
    if kind not in subclasses:
        raise UsageError(f"{path} holds a model of {kind!a}, which is not known: upgrade fedssl")
    return subclasses[kind]


def _head_file(folder: Path, site: str) -> Path:
    return folder / "heads" / f"{quote(site, safe='', errors='surrogateescape')}.safetensors"


def _load_own_head(folder: Path, site: str, shared_bias: Tensor) -> dict[str, Tensor]:
    """Returns the tensors of a site's own head, if it was made for the head with this bias."""
    path = _head_file(folder, site)
    if not path.exists():
        sites = sorted(unquote(file.stem) for file in path.parent.glob("*.safetensors"))
        remedy = (
            f"give one of {listed(sites, 10)}" if sites else "drop it, or give the site's results"
        )
        raise UsageError(f"--site {site} has no head in {folder}: {remedy}")
    tensors = load_sealed(path)
    if not torch.equal(tensors.pop("shared"), shared_bias):
        raise UsageError(f"{path} was made for another round's classifier: drop --site")
    return tensors
