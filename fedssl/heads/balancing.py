"""Makes a head for classes decide as if all classes were equally common.

Normally the sites weight each label by how rare its class is. A site with a *gate*, the filter that
keeps single patients from the server, refuses such weights, because a heavily weighted image would
stand out in the Gram matrix. The server then fits the unweighted regression and corrects its
outputs. A *group* is the images of one patient, slide or scene.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from fedssl.heads.fitted import Head
from fedssl.heads.gate.rules import JITTER_GROUPS
from fedssl.heads.ridge import Ridge
from fedssl.heads.settings import Settings
from fedssl.heads.sums import Ask, Sums

# A class's own estimate is shrunk towards that of all classes, which counts as this many groups.
_PRIOR_GROUPS = 3


class Balance:
    """The class weights of one fit, and the corrections that replace them behind a gate.

    Args:
        masses: For each of the C classes, the sum of its labels' weights.
        groups: For each class, the number of groups that have it.
        settings: They say whether to balance at all, and whether the sites have gates.

    Attributes:
        has_labels: Whether each class has any label.
        weights: The weight of a label of each class, which is 0 for a class without labels.
        is_weighted: Whether the sites apply those weights to the sums that are fitted.
        is_corrected: Whether the server corrects an unweighted fit instead.
        prior: The shares of the classes that the head's logits assume.
        loss_weights: The weight of a label of each class in the left-out loss.
        loss_mass: The sum of those weights over all labels. It is 0 if fewer than two classes have
            two groups or more, as the loss cannot be cross-validated then.
    """

    def __init__(self, masses: Tensor, groups: Tensor, settings: Settings) -> None:
        self.masses, self.has_labels = masses, groups > 0.5
        self.is_weighted = settings.balanced and not settings.is_gated
        self.is_corrected = settings.balanced and settings.is_gated
        if settings.balanced:
            mean_mass = masses.sum() / self.has_labels.sum()
            self.weights = (mean_mass / masses).where(self.has_labels, 0)
        else:
            self.weights = self.has_labels.double()
        self.prior = self.weights * masses / masses.sum()
        # No head can predict a class whose only group is left out. Counting that loss would only
        # make every head less confident.
        can_be_left_out = groups > 1.5
        self.loss_weights = self.weights * can_be_left_out
        self.loss_mass = float(self.loss_weights @ masses) if can_be_left_out.sum() > 1 else 0.0

    @property
    def fit_args(self) -> Sums:
        """The `class_weights` to send with the queries that fit the head, if the sites weight."""
        return {"class_weights": self.weights} if self.is_weighted else {}

    @property
    def loss_args(self) -> Sums:
        """The arguments for queries that compute a loss: `loss_weights`, and the prior as `mix`."""
        return {"mix": self.prior, "loss_weights": self.loss_weights}

    @property
    def prior_shift(self) -> Tensor:
        """The C values that turn balanced logits into those for the real shares of the classes."""
        return (-self.weights.log()).where(self.has_labels, 0)

    def corrections(self, ridge: Ridge, penalties: Sequence[float], ask: Ask) -> Sums:
        """Returns the C `scales` and the penalties x C `offsets` that balance a ridge head.

        The scales bring each class's output to the same range. The offsets take off half of the
        output that a class's own images get, as a linear discriminant does. Unless `is_corrected`,
        they are ones and zeros.
        """
        masses = self.masses
        offsets = masses.new_zeros(len(penalties), len(masses))
        if not self.is_corrected:
            return {"scales": torch.ones_like(masses), "offsets": offsets}

        known_masses = masses[self.has_labels]
        scales = (known_masses.mean() + JITTER_GROUPS) / (masses + JITTER_GROUPS) * self.has_labels
        is_imbalanced = known_masses.max() - known_masses.min() > 1e-6
        if is_imbalanced:
            other_classes_share = 1 - masses / masses.sum()
            # Both are sums over a class's own images: of its centred target, and of its centred
            # left-out output. Their ratio is the share of the target that the regression explains.
            target_sums = masses * other_classes_share
            output_sums = ask("own_outputs", ridge.left_out_args(*penalties))["outputs"]
            output_sums = output_sums - ridge.mass * ridge.mean_target.square()
            mean_explained = output_sums.sum(1, keepdim=True) / target_sums.sum()
            explained = (output_sums + _PRIOR_GROUPS * mean_explained) / (
                target_sums + _PRIOR_GROUPS
            )
            offsets = -explained.clamp(0, 1) * other_classes_share / 2
        return {"scales": scales, "offsets": scales * (offsets - ridge.mean_target)}


def apply_correction(head: Head, correction: Sums) -> Head:
    """Returns the head with the `scales` and `offsets` of `Balance.corrections` folded in.

    The correction must have been computed for a single penalty.
    """
    scales, (offsets,) = correction["scales"], correction["offsets"]
    return Head(scales[:, None] * head.weight, scales * head.bias + offsets)
