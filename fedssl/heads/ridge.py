"""Fits a ridge regression from the sites' sums, as in Fed3R (arXiv 2406.01116).

Each site sends its `regression_sums`. The server's `Ridge` is then exactly the regression on the
pooled features. To choose the penalty, each site computes `left_out_outputs` for its own images.
Those are cross-validated by *group*, which is the images of one patient, slide or scene.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from fedssl.heads.examples import Examples
from fedssl.heads.fitted import Head, Moments
from fedssl.heads.leaving_out import left_out_errors
from fedssl.heads.sums import Sums

# The penalties that are tried, as multiples of the features' total variance.
PENALTIES = torch.logspace(-1.5, 1.5, 7).tolist()
# The shapes of `Ridge.left_out_args`, for `Task.arguments`. R counts the eigenvectors, K the
# targets and P the penalties.
RIDGE_ARGUMENTS = {
    "mean": "D",
    "eigenvectors": "DR",
    "projected_targets": "RK",
    "mean_target": "K",
    "gains": "PR",
}


def regression_sums(examples: Examples) -> Sums:
    """Returns a chunk's sufficient statistics for a weighted linear regression.

    `rows` counts the images, and `mass` sums their weights. The others are weighted sums: `total`
    of the features (D), `targets` of the targets (C), `sums` of the targets times the features (C x
    D), and `gram` of the features' outer products (D x D).
    """
    features, targets, weights = examples.features, examples.targets.nan_to_num(), examples.weights
    weighted = features * weights[:, None]
    return {
        "rows": weights.new_tensor(len(weights)),
        "mass": weights.sum(),
        "total": weighted.sum(0),
        "targets": weights @ targets,
        "sums": targets.T @ weighted,
        "gram": features.T @ weighted,
    }


class Ridge:
    """A ridge regression with an intercept, solved for all penalties by one eigendecomposition.

    Args:
        sums: The sum of the sites' `regression_sums`.
        args: The arguments that the sites were given for those sums.
        basis: An optional D x K matrix. The regression is then on `features @ basis`, and the
            matrix is folded into the head, which still takes the D features.

    Attributes:
        mass: The sum of the images' weights.
        mean: The mean of the features, of length D.
        mean_target: The mean of the targets, of length C.
        class_sums: The C x D weighted sums of the targets times the features.
        eigenvalues: The K eigenvalues of the scatter matrix. Without a basis, K is D.
        eigenvectors: The D x K map from centred features onto its eigenvectors.
        projected_targets: The K x C sums of the features so mapped, times the targets.
    """

    def __init__(self, sums: Sums, args: Sums | None = None, basis: Tensor | None = None) -> None:
        self.basis = basis
        self.moments = Moments(sums["mass"], sums["total"], sums["gram"], args or {})
        self.mass, self.class_sums = sums["mass"], sums["sums"]
        self.mean, self.mean_target = sums["total"] / self.mass, sums["targets"] / self.mass
        eigenvalues, self.eigenvectors = eigh_in_basis(basis, self.scatter)
        self.eigenvalues = eigenvalues.clamp(min=0)
        centred_sums = self.class_sums - sums["targets"].outer(self.mean)
        self.projected_targets = (centred_sums @ self.eigenvectors).T
        # A group of n images holds between 1 and n images' worth of evidence, but has a weight of
        # 1. Dividing the penalties by sqrt(n) centres their range between those two ends.
        total_variance = (eigenvalues.sum() / self.mass).clamp(min=1e-9)
        self._penalty_unit = total_variance * (self.mass / sums["rows"]).sqrt()

    @property
    def scatter(self) -> Tensor:
        """The D x D weighted sum of the centred features' outer products."""
        return self.moments.gram - self.mass * self.mean.outer(self.mean)

    def head(self, penalty: float) -> Head:
        """Returns the solution at this penalty, which is on the scale of `PENALTIES`."""
        weight = (self.eigenvectors @ (self._gains(penalty)[:, None] * self.projected_targets)).T
        return Head(weight, self.mean_target - weight @ self.mean)

    def left_out_args(self, *penalties: float) -> Sums:
        """Returns the arguments for a site's `left_out_outputs` at these penalties.

        They are the arguments that the sums were asked with, the attributes that have the keys'
        names, and `gains`: the penalties x K values of 1 / (eigenvalue + penalty).
        """
        return self.moments.args | {
            "mean": self.mean,
            "eigenvectors": self.eigenvectors,
            "projected_targets": self.projected_targets,
            "mean_target": self.mean_target,
            "mass": self.mass,
            "gains": torch.stack([self._gains(penalty) for penalty in penalties]),
        }

    def _gains(self, penalty: float) -> Tensor:
        """Returns the eigenvalues of the inverse of the penalised scatter matrix."""
        return 1 / (self.eigenvalues + self._penalty_unit * penalty)


def eigh_in_basis(basis: Tensor | None, scatter: Tensor) -> tuple[Tensor, Tensor]:
    """Decomposes the scatter matrix of `features @ basis`, given the D x D one of the features.

    It returns the K eigenvalues, and the D x K map from the features onto the eigenvectors. A basis
    of None is the identity.
    """
    if basis is None:
        return torch.linalg.eigh(scatter)
    eigenvalues, eigenvectors = torch.linalg.eigh(basis.T @ scatter @ basis)
    return eigenvalues, basis @ eigenvectors


def left_out_outputs(examples: Examples, args: Sums) -> Iterator[Tensor]:
    """Yields, for each penalty, the N x C outputs with each row's group left out of the regression.

    Args:
        examples: A chunk with the same targets and weights that went into `regression_sums`.
        args: The result of `Ridge.left_out_args`.
    """
    inputs = (examples.features - args["mean"]) @ args["eigenvectors"]
    for gains in args["gains"]:
        outputs = inputs @ (gains[:, None] * args["projected_targets"]) + args["mean_target"]
        # The last column is the intercept's part of the hat matrix.
        factors = F.pad(inputs * gains.sqrt(), (0, 1), value=float(args["mass"]) ** -0.5)
        errors = examples.targets - outputs
        yield examples.targets - left_out_errors(errors, factors, examples.weights, examples.groups)
