"""The loss terms that are added to any method's objective: user verification and the label head.

Each term has a small network of its own on the encoder's features, which is called its head.
"""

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


class MethodView(Protocol):
    """The attributes of a `Method` that a term may use. `Method` documents each of them.

    `spec` has facts of the data, such as the numbers of clients and classes. `track` logs a metric,
    and `cohort_mean` averages a tensor over the round's clients, which are called the cohort.
    """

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
    """A loss on the encoder's features, with the head that it needs.

    Attributes:
        name: The attribute under which the method holds the head.
    """

    name: ClassVar[str]

    @abstractmethod
    def head_for(self, method: MethodView, head: Any) -> nn.Module | None:
        """Returns the head that the method's data calls for, or None if the term does not apply.

        `head` is the present one, or None. It is returned as it is if it still fits the data.
        """

    @abstractmethod
    def loss(self, method: MethodView, head: Any, features: Tensor, batch: Batch) -> Tensor:
        """Returns the weighted mean loss over the (V N) x D features of V views of N images."""


class VerificationTerm(Term):
    """User verification, the loss for naming the client from a view (arXiv 2405.02081)."""

    name = "verifier"

    def head_for(self, method: MethodView, head: Any) -> nn.Module | None:
        """Returns the head for `--method.user_vectors`, or None if unused or with one client.

        Only the paper's head learns a vector for each client, so only it is made anew when the
        number of clients changes. The others compare with statistics of the round's clients.
        """
        clients, temperature = method.spec.clients, method.user_temperature
        if method.user_verification == 0 or clients == 1:
            return None
        widths = method.encoder.feature_dim, method.hidden_dim
        if head_class := _WITHOUT_CLIENT_VECTORS.get(method.user_vectors):
            return head or head_class(*widths, temperature)
        if head is not None and len(head.client_vectors) == clients:
            return head
        return UserVerification(*widths, clients, temperature)

    def loss(self, method: MethodView, head: Any, features: Tensor, batch: Batch) -> Tensor:
        """Returns the weighted loss, and logs the metrics that some heads return beside it."""
        if isinstance(head, MomentVerification):
            if method.context.cohort.is_alone:  # there is no other client to tell this one from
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
    """A linear layer that first centres each row of features on its own mean, and fixes its length.

    Raw ReLU features are long and nearly parallel, so a plain layer overshoots at the rates that
    suit the encoder. The batch's mean cannot be subtracted instead, because under label skew that
    mean is the class.
    """

    # The loss of two views then curves by at most 4² + 1, and SGD descends at any rate up to 0.11.
    length = 4.0

    def forward(self, features: Tensor) -> Tensor:
        features = features.float()
        return super().forward(self.length * unit(features - features.mean(dim=1, keepdim=True)))


class LabelTerm(Term):
    """The cross-entropy of a linear head, on the images whose label training may see."""

    name = "label_head"

    def head_for(self, method: MethodView, head: Any) -> nn.Module | None:
        spec = method.spec
        still_fits = (
            head is not None and getattr(head, "out_features", spec.classes) == spec.classes
        )
        is_wanted = method.label_weight > 0 and spec.labelled
        if still_fits or not is_wanted:
            return head
        return NormalisedLinear(method.encoder.feature_dim, spec.classes)

    def loss(self, method: MethodView, head: Any, features: Tensor, batch: Batch) -> Tensor:
        labels = batch.labels.repeat(len(features) // len(batch))
        return method.label_weight * losses.label_cross_entropy(head(features), labels)
