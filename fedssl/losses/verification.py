"""The user-verification loss of Federated SimCLR (arXiv 2405.02081)."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fedssl.losses.numerics import in_float32, unit

_STRANGERS = 128
# A smaller variance of a cosine is lost in float32's rounding, which would then decide who wins.
_LEAST_VARIANCE = 1e-6
# The floor under an image's odds, so that one of a class that its batch lacks costs little.
_LEAST_ODDS = 0.02


@in_float32
def client_logits(embeddings: Tensor, client_vectors: Tensor, temperature: float) -> Tensor:
    return unit(embeddings) @ unit(client_vectors).T / temperature


@in_float32
def user_verification(
    embeddings: Tensor, client_vectors: Tensor, client: int | Tensor, temperature: float = 1.0
) -> Tensor:
    """Cross-entropy of naming `client` from the cosines of embeddings and client vectors.

    Only that client's vector gets a gradient: it has seen nothing that could place the others.
    """
    client = torch.as_tensor(client, device=embeddings.device)
    own = torch.arange(len(client_vectors), device=embeddings.device) == client
    vectors = torch.where(own[:, None], client_vectors, client_vectors.detach())
    logits = client_logits(embeddings, vectors, temperature)
    return F.cross_entropy(logits, client.expand(len(embeddings)))


class Verdict(NamedTuple):
    """The result of a verification loss on one batch.

    Attributes:
        loss: The scalar to minimise.
        metrics: Scalars to log, by name. Every verdict has `accuracy`, which says how well the
            images identify their client, and `chance`, which is the accuracy of a guess.
    """

    loss: Tensor
    metrics: dict[str, Tensor]


def cohort_verification(embeddings: Tensor, means: Tensor, temperature: float) -> Verdict:
    """Naming the first of the fixed `means` by cosine. A row of zeros is no candidate.

    A client whose own row is zero has nothing to verify, and its loss is zero.
    """
    present = means.any(dim=1)
    is_own = torch.arange(len(means), device=means.device) == 0
    candidates = is_own | (present & present[0])
    logits = client_logits(embeddings, means, temperature).masked_fill(~candidates, -torch.inf)
    accuracy = (logits.argmax(dim=1) == 0).float().mean()
    loss = -logits.log_softmax(dim=1)[:, 0].mean()
    return Verdict(loss, {"accuracy": accuracy, "chance": 1 / candidates.sum()})


@in_float32
def moment_verification(
    embeddings: Tensor, own: Tensor, first: Tensor, second: Tensor, temperature: float
) -> Verdict:
    """Naming `own` among 128 strangers from the Gaussian with these first and second moments.

    None is drawn. An embedding's logit for a stranger is Gaussian too, so the mean of its
    exponential has a closed form. The accuracy is the chance of beating one stranger.
    """
    centre = embeddings @ first
    # Noise for privacy can take a variance out of the range that unit vectors allow.
    variance = (((embeddings @ second) * embeddings).sum(dim=1) - centre.square()).clamp(0, 1)
    lead = embeddings @ own - centre
    log_odds = math.log(_STRANGERS) + variance / (2 * temperature**2) - lead / temperature
    wins = (1 + (lead / (2 * variance.clamp(min=_LEAST_VARIANCE)).sqrt()).detach().erf()) / 2
    metrics = {"accuracy": wins.mean(), "chance": wins.new_full((), 0.5)}
    return Verdict(F.softplus(log_odds).mean(), metrics)


@in_float32
def cluster_verification(memberships: Tensor, cohort_shares: Tensor, power: float = 2.5) -> Verdict:
    """Naming the client through shared clusters, of which each client holds its own mix.

    By Bayes' rule, an image makes its client more likely by the odds Σₖ p(k | image) p(k | client)
    / p(k). The loss is their negative logarithm, plus the divergence of p(k) from equal shares,
    which keeps every cluster in use. The accuracy is the share of images whose odds are above 1.

    The client's mix p(k | client) comes from the batch's other images, since an image that vouched
    for itself would need no clusters. No gradient flows through it.

    Args:
        memberships: N x K, each image's probabilities of the K clusters.
        cohort_shares: K, the cohort's mean of those.
        power: Unsure memberships blur a mix, so its ratio to p(k) is raised to this power.
    """
    images, clusters = memberships.shape
    # Noise for privacy can take a share to zero or below.
    shares = cohort_shares.clamp(min=0.01 / clusters)
    with torch.no_grad():
        others = (memberships.sum(dim=0) - memberships).clamp(min=0) / max(images - 1, 1)
        ratios = (others / shares) ** power
        ratios = ratios / (ratios * shares).sum(dim=1, keepdim=True).clamp(min=1e-12)
    odds = (memberships * ratios).sum(dim=1)
    surprise = -((odds + _LEAST_ODDS) / (1 + _LEAST_ODDS)).log().mean()
    imbalance = (shares * (clusters * shares).log()).sum()
    loss = surprise + imbalance
    accuracy, chance = (odds > 1).float().mean(), odds.new_full((), 0.5)
    return Verdict(loss, {"accuracy": accuracy, "chance": chance, "information": -loss})


@torch.no_grad()
def reliability(embeddings: Tensor, first: Tensor) -> Tensor:
    """The share of the spread among the clients' unit means that is not the luck of their batches.

    It is near 0 where the clients are alike, and there naming them would only teach noise.

    Args:
        embeddings: One for each image of this client's batch.
        first: The cohort's mean of those unit means.
    """
    mean, count = embeddings.mean(dim=0), len(embeddings)
    luck = (embeddings - mean).square().sum() / (count * max(count - 1, 1) * mean.square().sum())
    spread = (1 - first.square().sum()).clamp(min=1e-6)
    return (1 - luck / spread).nan_to_num(0).clamp(min=0)
