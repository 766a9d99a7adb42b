"""Knowledge distillation: a small student learns to give a large teacher's features."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedssl.data import Batch, Crops, DataSpec, ImageData
from fedssl.evaluation.features import Features, labelled_rows
from fedssl.methods.base import Method
from fedssl.models import Encoder, student
from fedssl.models.classifier import Classifier, load_classifier
from fedssl.models.encoders import check_size
from fedssl.models.freezing import freeze
from fedssl.models.origin import Origin
from fedssl.options.limits import NonNegative
from fedssl.runtime.files import CLASSIFIER_FILE
from fedssl.runtime.ranks import Ranks

_STUDENT = "student_cnn"
_MOST_HELD_BACK = 0.2  # of a site's images
# The student starts from random weights, however well trained the --encoder is.
_AS_FROM_SCRATCH = {"lr": 0.1, "head_warmup": 0, "frozen_statistics": False}


class Teacher(nn.Module):
    """A frozen encoder, with the frozen map from its features to the student's targets.

    That map is a random projection until `learn_from` is called.

    Args:
        encoder: The large encoder.
        classes: The number of classes that its classifier may predict.
        class_weight: How much the classifier's prediction counts beside the features.
    """

    def __init__(self, encoder: Encoder, classes: int, class_weight: float) -> None:
        super().__init__()
        self.encoder, self.class_weight = encoder, class_weight
        self.centre = nn.Parameter(torch.zeros(encoder.feature_dim))
        self.directions = nn.Parameter(torch.randn(encoder.feature_dim, student.FEATURES))
        self.weight = nn.Parameter(torch.zeros(classes, encoder.feature_dim))
        self.bias = nn.Parameter(torch.zeros(classes))
        # A direction for each class, towards which the targets of that predicted class are moved.
        self.codes = nn.Parameter(torch.zeros(classes, student.FEATURES))
        freeze(self.requires_grad_(False), statistics=True)

    def learn_from(self, classifier: Classifier) -> None:
        """Copies a classifier's encoder and head, and sets the map to its main directions.

        Those are the leading principal components of its features, each divided by the square root
        of its standard deviation. A classifier without such statistics leaves the map random.
        """
        self.encoder.load_state_dict(classifier.encoder.state_dict())
        if classifier.centre is not None:
            inverse_stds, eigenvectors = torch.linalg.eigh(classifier.whitening)
            half_whitened = (eigenvectors * inverse_stds.sqrt())[:, : student.FEATURES]
            self.centre.copy_(classifier.centre)
            self.directions.zero_()[:, : half_whitened.shape[1]] = half_whitened
        if len(classifier.classes) == len(self.bias) and not classifier.numbers:
            self.weight.copy_(classifier.weight.detach())
            self.bias.copy_(classifier.bias.detach())
            self.codes.copy_(F.normalize(nn.init.orthogonal_(torch.empty_like(self.codes))))

    def forward(self, features: Tensor) -> Tensor:
        """Returns the N x `student.FEATURES` targets for the encoder's features, at unit length."""
        features = F.normalize(features.float())
        probabilities = F.linear(features, self.weight, self.bias).softmax(dim=1)
        projected = F.normalize((features - self.centre) @ self.directions)
        return F.normalize(projected + self.class_weight * probabilities @ self.codes)


class Distillation(Method):
    """Trains `student_cnn` to give, for a view, what the --encoder gives for the whole image.

    This is distillation of features (Romero et al., arXiv 1412.6550), and needs no label. The loss
    is the squared distance between the student's N x 128 features and its targets, both at unit
    length. If the --encoder is a run with a classifier, the targets also hold that classifier's
    predictions.

    Args:
        class_weight: How much those predictions count beside the features.

    Example:
        >>> import fedssl
        >>> method = fedssl.Distillation(encoder="small_cnn")  # in practice, a run folder
    """

    has_objective = False
    crops = (Crops(count=1),)
    trains_named_encoder = False

    # The target of each training image. It is never saved or sent.
    targets: Tensor

    def __init__(self, class_weight: NonNegative[float] = 1.5, **kwargs: Any) -> None:
        for name, value in _AS_FROM_SCRATCH.items():
            if name not in kwargs:
                kwargs[name] = self.made_with[name] = value
        super().__init__(**kwargs)
        self.class_weight = class_weight
        self.teacher_origin.check()

    @property
    def origin(self) -> Origin:
        """The origin of the student, which is the encoder that trains."""
        return Origin(_STUDENT)

    @property
    def teacher_origin(self) -> Origin:
        """The origin of the teacher, which the --encoder names."""
        return super().origin

    def build(self, spec: DataSpec) -> None:
        teacher_encoder = self.teacher_origin.encoder(
            self.norm, spec.image_size, spec.channels, spec.reading
        )
        check_size(teacher_encoder.architecture, spec.image_size)
        super().build(spec)
        # A real site is told one input scaling for all its encoders.
        self.encoder.set_scaling(**teacher_encoder.scaling)
        self.teacher = Teacher(teacher_encoder, spec.classes, self.class_weight)
        if (file := Path(self.architecture).expanduser() / CLASSIFIER_FILE).exists():
            self.teacher.learn_from(load_classifier(file))
        self.register_buffer("targets", torch.zeros(0, student.FEATURES), persistent=False)

    def make_projector(self, feature_dim: int) -> nn.Module:
        return nn.Identity()

    def see_images(self, data: ImageData, ranks: Ranks) -> None:
        """Computes each image's target once, from the teacher's stored features if it can."""
        features = Features(self.teacher.encoder, data, ranks, is_kept=True)
        self.targets = self.teacher(features.of("train", torch.arange(len(data.train))))
        self.targets[_held_back(data)] = 0

    def loss(self, batch: Batch) -> Tensor:
        features = self.encoder(batch.views.flatten(0, 1))
        if len(self.targets):
            targets = self.targets[batch.indices]
        else:  # no targets are stored for a server's made-up batch, or for the user's own loader
            targets = self.teacher(self.teacher.encoder(batch.views[0]))
        outputs = F.normalize(features.float()).unflatten(0, (-1, len(batch)))
        # The squared distance, which is 0 for an image without a target.
        loss = 2 * ((targets - outputs) * targets).sum(2).mean()
        self.track("train/objective", loss)
        return loss + self.extra_terms(features, batch)

    def many_view_objective(self, views: Tensor) -> Tensor:
        """Is never called. Defining it declares that `loss` takes any number of views."""
        return views.new_zeros(())


def _held_back(data: ImageData) -> Tensor:
    """Returns for each training image whether the student must get no target for it.

    That holds for each group of images with a label, unless such groups make up over a fifth of
    their site. The teacher's prediction for a labelled image is its label. A student that had
    learned it would look perfect in cross-validation, and its head would be overconfident.
    """
    train = data.train
    groups = np.arange(len(train)) if train.groups is None else train.groups
    is_labelled = np.isin(groups, groups[labelled_rows(data, "train").numpy()])
    sites = np.zeros(len(train), int) if train.sites is None else train.sites + 1
    shares = np.bincount(sites, is_labelled)[sites] / np.bincount(sites)[sites]
    return torch.from_numpy(is_labelled & (shares <= _MOST_HELD_BACK))
