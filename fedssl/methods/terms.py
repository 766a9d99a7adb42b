"""The loss terms that join any objective where the data calls for them."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, Protocol

from torch import Tensor, nn

from fedssl import losses
from fedssl.data import Batch, DataSpec
from fedssl.losses.numerics import unit
from fedssl.methods.context import Context
from fedssl.models.heads import (
    ClusterVerification,
    CohortVerification,
    MomentVerification,
    UserVerification,
)

_WITHOUT_CLIENT_VECTORS = {
    "moments": MomentVerification,
    "clusters": ClusterVerification,
    "cohort": CohortVerification,
}


class Owner(Protocol):
    """What a term reads of its method."""

    spec: DataSpec
    encoder: Any
    context: Context
    hidden_dim: int
    user_verification: float
    user_temperature: float
    user_vectors: Any
    label_weight: float

    def track(self, name: str, value: Tensor | float) -> None: ...
    def cohort_mean(self, name: str, value: Tensor, bound: float | None = None) -> Tensor: ...


class Term(ABC):
    """A head on the encoder's features, and its loss. The method holds the head as `name`."""

    name: ClassVar[str]

    @abstractmethod
    def head_for(self, method: Owner, head: Any) -> nn.Module | None:
        """The head that `method.spec` calls for, if any: the present `head` where it will do."""

    @abstractmethod
    def loss(self, method: Owner, head: Any, features: Tensor, batch: Batch) -> Tensor:
        """The weighted mean over `features`, which has a row for each view of each image."""


class NameTheClient(Term):
    """User verification (arXiv 2405.02081)."""

    name = "verifier"

    def head_for(self, method: Owner, head: Any) -> nn.Module | None:
        clients, temperature = method.spec.clients, method.user_temperature
        if method.user_verification == 0 or clients == 1:
            return None
        widths = method.encoder.feature_dim, method.hidden_dim
        if kind := _WITHOUT_CLIENT_VECTORS.get(method.user_vectors):
            return head or kind(*widths, temperature)
        if head is not None and len(head.client_vectors) == clients:
            return head
        return UserVerification(*widths, clients, temperature)

    def loss(self, method: Owner, head: Any, features: Tensor, batch: Batch) -> Tensor:
        if isinstance(head, MomentVerification):
            if method.context.cohort.is_alone:
                return features.new_zeros(())
            is_noised = method.context.cohort.is_noised
            verdict = head(features, method.cohort_mean, len(batch), is_noised)
        elif isinstance(head, CohortVerification):
            verdict = head(features)
        else:
            return method.user_verification * head(features, batch.client)
        for name, value in verdict.metrics.items():
            method.track(f"verification/{name}", value)
        return method.user_verification * verdict.loss


class NormalisedLinear(nn.Linear):
    """Takes each row of features less its own mean, and at a fixed length.

    Raw ReLU features are long and nearly parallel, so that a plain head overshoots at the rates
    that suit the encoder. A batch's mean cannot be used: under label skew it is the class.
    """

    # The loss of two views then curves by at most 4² + 1, and SGD descends at any rate up to 0.11.
    length = 4.0

    def forward(self, features: Tensor) -> Tensor:
        features = features.float()
        return super().forward(self.length * unit(features - features.mean(dim=1, keepdim=True)))


class PredictTheLabel(Term):
    """The cross-entropy of a linear head, on the images whose label training may see."""

    name = "label_head"

    def head_for(self, method: Owner, head: Any) -> nn.Module | None:
        spec = method.spec
        fits = head is not None and getattr(head, "out_features", spec.classes) == spec.classes
        if fits or not (method.label_weight > 0 and spec.labelled):
            return head
        return NormalisedLinear(method.encoder.feature_dim, spec.classes)

    def loss(self, method: Owner, head: Any, features: Tensor, batch: Batch) -> Tensor:
        labels = batch.labels.repeat(len(features) // len(batch))
        return method.label_weight * losses.label_cross_entropy(head(features), labels)
