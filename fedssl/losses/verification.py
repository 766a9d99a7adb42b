"""User verification: a loss for telling, from a view of an image, which client holds it.

Federated SimCLR (arXiv 2405.02081) adds it to each client's contrastive loss. Where clients hold
different classes, it separates images that never meet in one batch. An embedding here is the output
of a small network on the encoder's features, and the cohort is the clients of one round.

`user_verification` is the paper's loss, with a learned vector for each client. The other three need
no such vectors. `cohort_verification` compares with each client's mean embedding, and
`moment_verification` and `cluster_verification` need only sums over the cohort.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fedssl.losses.numerics import in_float32, unit

# The number of imagined other clients that `moment_verification` compares with.
_OTHER_CLIENTS = 128
# A smaller variance of a cosine is lost in float32's rounding, which would then decide who wins.
_MIN_VARIANCE = 1e-6
# The floor under an image's odds, so that one of a class that its batch lacks costs little.
_MIN_ODDS = 0.02


class VerificationResult(NamedTuple):
    """The result of a verification loss on one batch.

    Attributes:
        loss: The scalar to minimise.
        metrics: Scalars to log, by name. Every result has `accuracy`, which says how well the
            images identify their client, and `chance`, which is the accuracy of a guess.
    """

    loss: Tensor
    metrics: dict[str, Tensor]


@in_float32
def client_logits(embeddings: Tensor, client_vectors: Tensor, temperature: float) -> Tensor:
    """Returns the N x K cosines of N embeddings with K clients' vectors, over the temperature."""
    return unit(embeddings) @ unit(client_vectors).T / temperature


@in_float32
def user_verification(
    embeddings: Tensor, client_vectors: Tensor, client: int | Tensor, temperature: float = 1.0
) -> Tensor:
    """Returns the mean cross-entropy of predicting each embedding's client (arXiv 2405.02081).

    Only this client's vector gets a gradient, as it has seen nothing that could place the others.

    Args:
        embeddings: N x D, all from one client's images.
        client_vectors: K x D, a learned vector for each client.
        client: The client that holds the images, as a `Client`, an index or `batch.client`.
        temperature: Divides the cosines between the embeddings and the vectors.
    """
    client_index = torch.as_tensor(client, device=embeddings.device)
    is_own = torch.arange(len(client_vectors), device=embeddings.device) == client_index
    vectors = torch.where(is_own[:, None], client_vectors, client_vectors.detach())
    logits = client_logits(embeddings, vectors, temperature)
    return F.cross_entropy(logits, client_index.expand(len(embeddings)))


def cohort_verification(
    embeddings: Tensor, means: Tensor, temperature: float
) -> VerificationResult:
    """Returns the loss for identifying this client among the mean embeddings of its cohort.

    The accuracy is the share of the embeddings that are closest to this client's mean.

    Args:
        embeddings: N x D, from this client's images.
        means: K x D fixed mean embeddings, with this client's first. A row of zeros stands for a
            client that sent none, and is no candidate. If the first row is zero, so is the loss.
        temperature: Divides the cosines between the embeddings and the means.
    """
    is_present = means.any(dim=1)
    is_own = torch.arange(len(means), device=means.device) == 0
    is_candidate = is_own | (is_present & is_present[0])
    logits = client_logits(embeddings, means, temperature).masked_fill(~is_candidate, -torch.inf)
    accuracy = (logits.argmax(dim=1) == 0).float().mean()
    loss = -logits.log_softmax(dim=1)[:, 0].mean()
    return VerificationResult(loss, {"accuracy": accuracy, "chance": 1 / is_candidate.sum()})


@in_float32
def moment_verification(
    embeddings: Tensor,
    own_vector: Tensor,
    first_moment: Tensor,
    second_moment: Tensor,
    temperature: float,
) -> VerificationResult:
    """Returns the loss for telling this client from 128 hypothetical other clients.

    A client's vector is its mean embedding at unit length. The other clients' vectors are modelled
    as a Gaussian with the cohort's first and second moments. An embedding's logit for such a client
    is then Gaussian too, so the expected softmax denominator has a closed form and nothing is
    sampled. The accuracy is the probability that this client's logit beats that of one other
    client.

    Args:
        embeddings: N x D with rows of unit length, from this client's images.
        own_vector: D values, this client's mean embedding at unit length.
        first_moment: D values, the cohort's mean of those vectors.
        second_moment: D x D, the cohort's mean of their outer products.
        temperature: Divides the cosines.
    """
    other_mean = embeddings @ first_moment
    other_mean_square = ((embeddings @ second_moment) * embeddings).sum(dim=1)
    # Noise for privacy can take a variance out of the range that unit vectors allow.
    variance = (other_mean_square - other_mean.square()).clamp(0, 1)
    margin = embeddings @ own_vector - other_mean
    log_odds_against = (
        math.log(_OTHER_CLIENTS) + variance / (2 * temperature**2) - margin / temperature
    )
    scaled_margin = (margin / (2 * variance.clamp(min=_MIN_VARIANCE)).sqrt()).detach()
    win_chances = (1 + scaled_margin.erf()) / 2
    metrics = {"accuracy": win_chances.mean(), "chance": win_chances.new_full((), 0.5)}
    return VerificationResult(F.softplus(log_odds_against).mean(), metrics)


@in_float32
def cluster_verification(
    memberships: Tensor, cohort_shares: Tensor, power: float = 2.5
) -> VerificationResult:
    """Returns the loss for identifying this client from the clusters that its images fall in.

    Each client has its own distribution over K clusters, its *mix*. By Bayes' rule, an image makes
    its client more likely by the odds Σₖ p(k | image) p(k | client) / p(k), over the clusters k.
    The loss is the negative logarithm of those odds, plus the divergence of p(k) from equal shares,
    which keeps every cluster in use. The accuracy is the share of the images whose odds are above
    1, and the metric `information` is the negated loss.

    The client's mix p(k | client) comes from the batch's other images. If an image counted in its
    own mix, it could raise its odds even where all clients are alike. No gradient flows through the
    mix.

    Args:
        memberships: N x K, each image's probabilities p(k | image) of the K clusters.
        cohort_shares: K values, p(k): the cohort's mean of those probabilities.
        power: The exponent on the ratio of the mix to p(k). It sharpens the mix, which soft
            memberships flatten.
    """
    images, clusters = memberships.shape
    # Noise for privacy can take a share to zero or below.
    shares = cohort_shares.clamp(min=0.01 / clusters)
    with torch.no_grad():
        mix_of_others = (memberships.sum(dim=0) - memberships).clamp(min=0) / max(images - 1, 1)
        ratios = (mix_of_others / shares) ** power
        ratios = ratios / (ratios * shares).sum(dim=1, keepdim=True).clamp(min=1e-12)
    odds = (memberships * ratios).sum(dim=1)
    negative_log_odds = -((odds + _MIN_ODDS) / (1 + _MIN_ODDS)).log().mean()
    divergence_from_uniform = (shares * (clusters * shares).log()).sum()
    loss = negative_log_odds + divergence_from_uniform
    accuracy, chance = (odds > 1).float().mean(), odds.new_full((), 0.5)
    return VerificationResult(loss, {"accuracy": accuracy, "chance": chance, "information": -loss})


@torch.no_grad()
def reliability(embeddings: Tensor, first_moment: Tensor) -> Tensor:
    """Returns the share of the variance among the clients' vectors that is not sampling noise.

    A client's vector is its batch's mean embedding at unit length. The share is near 0 where the
    clients are alike. A verification loss would then only fit noise.

    Args:
        embeddings: N x D, one for each image of this client's batch.
        first_moment: D values, the cohort's mean of the clients' vectors.
    """
    mean, count = embeddings.mean(dim=0), len(embeddings)
    sum_of_squares = (embeddings - mean).square().sum()
    sampling_variance = sum_of_squares / (count * max(count - 1, 1) * mean.square().sum())
    total_variance = (1 - first_moment.square().sum()).clamp(min=1e-6)
    return (1 - sampling_variance / total_variance).nan_to_num(0).clamp(min=0)
