"""The small networks that sit on the encoder in training: the MLP, and the verification heads.

User verification asks which client a view came from. Each head here embeds the view's features, and
compares the embedding with something that stands for each client. They differ in what that is, and
so in what the clients must share. `docs/explanations/verification.md` compares them.

The cohort is the clients of one round. A `VerificationResult` has a loss and its metrics.
"""

import math
from collections import OrderedDict
from collections.abc import Callable
from itertools import pairwise
from typing import Literal

import torch
from torch import Tensor, nn

from fedssl import losses
from fedssl.losses.numerics import refilled, unit
from fedssl.losses.verification import (
    VerificationResult,
    client_logits,
    cluster_verification,
    cohort_verification,
    moment_verification,
    reliability,
)

HeadNorm = Literal["none", "batch", "group"]

CohortMean = Callable[[str, Tensor, float], Tensor]

_EMBEDDING_DIM = 128


def mlp(
    *widths: int,
    norm: HeadNorm = "none",
    output_norm: bool = False,
    activation: type[nn.Module] = nn.ReLU,
) -> nn.Module:
    """Returns a multilayer perceptron.

    Args:
        widths: The width of the input, of each hidden layer and of the output.
        norm: The normalisation after each hidden layer.
        output_norm: Whether the output is normalised too, without a learned scale or shift.
        activation: The activation after each hidden layer.
    """
    *hidden, (last_input, output) = pairwise(widths)
    layers = []
    for inputs, width in hidden:
        layers += [*_linear(inputs, width, _norm_layer(norm, width)), activation()]
    layers += _linear(last_input, output, _norm_layer(norm, output, False) if output_norm else None)
    return nn.Sequential(OrderedDict(layers=nn.Sequential(*layers)))


def _linear(inputs: int, outputs: int, norm: nn.Module | None) -> list[nn.Module]:
    """Returns a linear layer and its norm, if any. A norm would cancel a bias, so it gets none."""
    return [nn.Linear(inputs, outputs, bias=False), norm] if norm else [nn.Linear(inputs, outputs)]


def _norm_layer(norm: HeadNorm, width: int, affine: bool = True) -> nn.Module | None:
    if norm == "batch":
        return nn.BatchNorm1d(width, affine=affine)
    if norm == "group":
        # A vector has no pixels to average over, so a group needs many channels.
        groups = math.gcd(width, max(width // 64, 1))
        return nn.GroupNorm(groups, width, affine=affine)
    return None


class UserVerification(nn.Module):
    """The verification head of arXiv 2405.02081, which learns one vector for each client."""

    def __init__(self, feature_dim: int, hidden_dim: int, clients: int, temperature: float) -> None:
        super().__init__()
        self.head = mlp(feature_dim, hidden_dim, _EMBEDDING_DIM)
        self.client_vectors = nn.Parameter(unit(torch.randn(clients, _EMBEDDING_DIM)))
        self.temperature = temperature

    def logits(self, features: Tensor) -> Tensor:
        """Returns the M x clients logits for M x D features."""
        return client_logits(self.head(features), self.client_vectors, self.temperature)

    def forward(self, features: Tensor, client: Tensor) -> Tensor:
        """Returns the mean cross-entropy of naming this client from each row of the features."""
        embeddings = self.head(features)
        return losses.user_verification(embeddings, self.client_vectors, client, self.temperature)


class CohortVerification(nn.Module):
    """A verification head that compares a view with the mean embedding of each client in the round.

    Attributes:
        means: The mean embedding of each client of the cohort, with the training client's first.
    """

    means: Tensor

    def __init__(self, feature_dim: int, hidden_dim: int, temperature: float) -> None:
        super().__init__()
        self.head = mlp(feature_dim, hidden_dim, _EMBEDDING_DIM)
        self.register_buffer("means", torch.zeros(1, _EMBEDDING_DIM), persistent=False)
        self.temperature = temperature

    def mean(self, features: Tensor) -> Tensor:
        """Returns the mean embedding of a client's features, which stands for that client."""
        return unit(self.head(features).float()).mean(dim=0)

    def meet(self, means: Tensor | None) -> None:
        """Stores the cohort's mean embeddings, a row for each client. None sets them to zero.

        A client that sent no embedding has a row of zeros.
        """
        self.means = self.means.zero_() if means is None else refilled(self.means, means)

    def forward(self, features: Tensor) -> VerificationResult:
        return cohort_verification(self.head(features), self.means, self.temperature)


class MomentVerification(nn.Module):
    """A verification head that needs only two sums over the cohort.

    A client's vector is its batch's mean embedding. The sums are the first and the second moment of
    those vectors, and a Gaussian with those moments stands for all other clients.
    """

    width = 64

    def __init__(self, feature_dim: int, hidden_dim: int, temperature: float) -> None:
        super().__init__()
        self.head = mlp(feature_dim, hidden_dim, self.width)
        self.temperature = temperature

    def forward(
        self, features: Tensor, cohort_mean: CohortMean, images: int, is_noised: bool
    ) -> VerificationResult:
        """Returns the loss and its metrics.

        Args:
            features: The (V N) x D features of V views of N images, one view after another.
            cohort_mean: The method's `cohort_mean`, which averages a value over the round's
                clients.
            images: N, the number of images.
            is_noised: Whether differential privacy adds noise to those means.
        """
        embeddings = unit(self.head(features).float())
        client_vector = unit(embeddings.detach().mean(dim=0))
        first_moment = cohort_mean("verification/first", client_vector, 1.0)
        second_moment = cohort_mean(
            "verification/second", client_vector[:, None] * client_vector, 1.0
        )
        verdict = moment_verification(
            embeddings, client_vector, first_moment, second_moment, self.temperature
        )
        if is_noised:  # noise would pass for clients that are all alike
            return verdict
        image_embeddings = embeddings.unflatten(0, (-1, images)).mean(dim=0)
        return verdict._replace(loss=reliability(image_embeddings, first_moment) * verdict.loss)


class ClusterVerification(MomentVerification):
    """A verification head that sorts images into clusters whose shares differ between clients.

    It needs only the cohort's mean share of each cluster. That suits clients which hold several
    classes each, and so have no single direction of their own.
    """

    width = 32

    def forward(
        self, features: Tensor, cohort_mean: CohortMean, images: int, is_noised: bool
    ) -> VerificationResult:
        view_outputs = unit(self.head(features).float()).unflatten(0, (-1, images))
        memberships = (unit(view_outputs.mean(dim=0)) / self.temperature).softmax(dim=1)
        shares = cohort_mean("verification/shares", memberships.mean(dim=0), 1.0)
        return cluster_verification(memberships, shares)
