"""The test for unfamiliar images: a Mahalanobis distance that few of the sites' images reach.

It is shipped with the classifier. A whole covariance of few images would give away the space that
they span, and so tell exactly who took part. So only its leading directions are kept, and all
others share one variance, as in probabilistic PCA.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from fedssl.heads.examples import Examples, equal_groups
from fedssl.heads.fitted import Moments
from fedssl.heads.leaving_out import left_out_errors
from fedssl.heads.sums import Ask, Sums
from fedssl.heads.tallies import DISTANCES, binned, edge_below
from fedssl.runtime.intervals import wilson_interval

FAMILIAR_SHARE = 0.975
GROUPS_A_DIRECTION = 4
_SHRINKAGE = 0.1  # times the features' mean variance in one direction


def familiarity(moments: Moments, ask: Ask) -> Sums:
    """Returns the `centre`, the `whitening` and the `farthest` squared distance that is usual."""
    centre = moments.total / moments.mass
    eigenvalues, eigenvectors = torch.linalg.eigh(
        moments.gram / moments.mass - centre.outer(centre)
    )
    variances = eigenvalues.clamp(min=0) + (_SHRINKAGE * eigenvalues.mean()).clamp(min=1e-12)
    # Each group adds about 1 to the mass.
    dropped = max(len(centre) - round(float(moments.mass)) // GROUPS_A_DIRECTION, 0)
    other_variance = variances[: max(dropped, 1)].mean()
    directions, variances = eigenvectors[:, dropped:], variances[dropped:]
    given = {"centre": centre, "directions": directions, "variances": variances}
    given |= {"other_variance": other_variance, "mass": moments.mass}
    counts = ask("distances", given | moments.arguments)["bins"]
    if moments.has_unlabelled:
        counts = counts + ask("unlabelled_distances", given)["bins"]
    whitening = directions * (variances.rsqrt() - other_variance.rsqrt()) @ directions.T
    whitening.diagonal().add_(other_variance.rsqrt())
    return {"centre": centre, "whitening": whitening, "farthest": farthest(counts, DISTANCES)}


def describe_unfamiliar_share(unfamiliar: int, images: int) -> str:
    """Returns how the share of unfamiliar images compares with that among the sites' own."""
    share, expected = unfamiliar / images, 1 - FAMILIAR_SHARE
    found = f"{unfamiliar} images ({share:.1%}) are marked unfamiliar"
    usual = f"the {expected:.1%} that are expected of images like the sites'"
    if share <= expected:
        return f"{found}, which is no more than {usual}."
    if wilson_interval(share, images)[0] <= expected:
        return f"{found}, which is within chance of {usual}."
    return (
        f"{found}, which is {share / expected:.1f} times {usual}: look at those with the largest "
        "distance, and label some if they are of a new kind."
    )


def left_out_distances(examples: Examples, given: Sums) -> Sums:
    """Returns a histogram of how far each image lies from the images of all other groups.

    Its own group has pulled the kept directions towards it. That is undone by treating the rest
    of its features as the errors of a regression on those directions.
    """
    offsets = examples.features - given["centre"]
    along = offsets @ given["directions"]
    rest = (offsets - along @ given["directions"].T) / given["other_variance"].sqrt()
    along = along / given["variances"].sqrt()
    factors = F.pad(along, (0, 1), value=1) / given["mass"].sqrt()
    both = left_out_errors(torch.cat([along, rest], 1), factors, examples.weights, examples.groups)
    kept = along.shape[1]
    squares = (along * both[:, :kept]).sum(1) + both[:, kept:].square().sum(1)
    bins = binned(squares.clamp(min=1e-12).log(), DISTANCES)
    return {"bins": bins.bincount(equal_groups(examples.groups), len(DISTANCES) - 1).double()}


def farthest(counts: Tensor, edges: Tensor) -> Tensor:
    """Returns the squared distance beyond which few lie, from a histogram of its logarithm."""
    return torch.tensor(-edge_below(counts.flip(0), -edges.flip(0), FAMILIAR_SHARE)).double().exp()
