"""Fits the test for unfamiliar images: a Mahalanobis distance that few of the sites' images exceed.

An *unfamiliar* image is one that is out of distribution. A *group* is the images of one patient,
slide or scene.

The test is stored with the classifier. The full covariance of a few images would reveal the
subspace that they span, and so who took part. Only its leading eigenvectors are therefore kept, and
all other directions share one variance, as in probabilistic PCA.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from fedssl.heads.examples import Examples, equal_group_weights
from fedssl.heads.fitted import Moments
from fedssl.heads.leaving_out import left_out_errors
from fedssl.heads.sums import Ask, Sums
from fedssl.heads.tallies import LOG_DISTANCE_EDGES, bin_indices, conformal_threshold
from fedssl.runtime.intervals import wilson_interval

# The share of new images from the same sites that should pass as familiar.
FAMILIAR_SHARE = 0.975
# One eigenvector is kept for every so many groups.
GROUPS_PER_DIRECTION = 4
# This multiple of the mean eigenvalue is added to every eigenvalue.
_SHRINKAGE = 0.1


def fit_familiarity_test(moments: Moments, ask: Ask) -> Sums:
    """Returns the test's `centre` (D), `whitening` (D x D) and `farthest` (a scalar).

    An image is unfamiliar if the squared length of `(features - centre) @ whitening` is above
    `farthest`. That threshold comes from the sites' histograms of `left_out_distances`.
    """
    centre = moments.total / moments.mass
    covariance = moments.gram / moments.mass - centre.outer(centre)
    eigenvalues, eigenvectors = torch.linalg.eigh(covariance)  # in ascending order
    variances = eigenvalues.clamp(min=0) + (_SHRINKAGE * eigenvalues.mean()).clamp(min=1e-12)
    groups = round(float(moments.mass))  # each adds about 1 to the mass
    dropped = max(len(centre) - groups // GROUPS_PER_DIRECTION, 0)
    other_variance = variances[: max(dropped, 1)].mean()
    directions, variances = eigenvectors[:, dropped:], variances[dropped:]

    args = {
        "centre": centre,
        "directions": directions,
        "variances": variances,
        "other_variance": other_variance,
        "mass": moments.mass,
    }
    histogram = ask("distances", args | moments.args)["bins"]
    if moments.has_unlabelled:
        histogram = histogram + ask("unlabelled_distances", args)["bins"]

    whitening = directions * (variances.rsqrt() - other_variance.rsqrt()) @ directions.T
    whitening.diagonal().add_(other_variance.rsqrt())
    threshold = distance_threshold(histogram, LOG_DISTANCE_EDGES)
    return {"centre": centre, "whitening": whitening, "farthest": threshold}


def left_out_distances(examples: Examples, args: Sums) -> Sums:
    """Returns, as `bins`, a histogram of each image's log squared distance from all other groups.

    An image's own group has pulled the kept eigenvectors towards it, so it seems closer than a new
    image would. To undo that, the rest of its features are treated as the residuals of a regression
    on those eigenvectors, from which the group is then left out.

    Args:
        examples: A chunk of a site's images.
        args: The fitted Gaussian: its `centre`, its D x K kept `directions` with their `variances`,
            the `other_variance` of all other directions, and the images' total weight, `mass`.
    """
    centred = examples.features - args["centre"]
    projections = centred @ args["directions"]
    residuals = (centred - projections @ args["directions"].T) / args["other_variance"].sqrt()
    projections = projections / args["variances"].sqrt()

    factors = F.pad(projections, (0, 1), value=1) / args["mass"].sqrt()
    both = torch.cat([projections, residuals], dim=1)
    left_out = left_out_errors(both, factors, examples.weights, examples.groups)
    kept = projections.shape[1]
    squares = (projections * left_out[:, :kept]).sum(1) + left_out[:, kept:].square().sum(1)

    bins = bin_indices(squares.clamp(min=1e-12).log(), LOG_DISTANCE_EDGES)
    weights = equal_group_weights(examples.groups)
    return {"bins": bins.bincount(weights, len(LOG_DISTANCE_EDGES) - 1).double()}


def distance_threshold(histogram: Tensor, edges: Tensor) -> Tensor:
    """Returns the squared distance that `FAMILIAR_SHARE` of new images stay below.

    Args:
        histogram: The counts of the logarithms of the squared distances.
        edges: The edges of its bins.
    """
    # Negating the values turns a lower threshold into an upper one.
    log_threshold = -conformal_threshold(histogram.flip(0), -edges.flip(0), FAMILIAR_SHARE)
    return torch.tensor(log_threshold).double().exp()


def describe_unfamiliar_share(unfamiliar: int, images: int) -> str:
    """Returns a sentence on whether more of these images are unfamiliar than is to be expected."""
    share, expected = unfamiliar / images, 1 - FAMILIAR_SHARE
    start = f"{unfamiliar} images ({share:.1%}) are marked unfamiliar"
    usual = f"the {expected:.1%} that are expected of images like the sites'"
    if share <= expected:
        return f"{start}, which is no more than {usual}."
    if wilson_interval(share, images)[0] <= expected:
        return f"{start}, which is within chance of {usual}."
    return (
        f"{start}, which is {share / expected:.1f} times {usual}: look at those with the largest "
        "distance, and label some if they are of a new kind."
    )
