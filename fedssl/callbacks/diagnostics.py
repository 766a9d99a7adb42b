"""Measures, without any labels, why a run learns or does not.

"Projections" are the outputs of the projection head, on which the self-supervised loss acts.
"""

import math
from statistics import fmean
from typing import Annotated, Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from fedssl.callbacks.measure import Measure
from fedssl.callbacks.snapshot import Snapshot, method_of
from fedssl.evaluation import effective_rank, geometry
from fedssl.evaluation.information import identity_bound, info_nce_bound
from fedssl.federation import Pooled
from fedssl.losses.infonce import cosine_logits
from fedssl.methods import SimCLR
from fedssl.methods.momentum import MomentumMethod
from fedssl.models.heads import UserVerification
from fedssl.options.limits import Range
from fedssl.reporting.symptoms import describe_collapse
from fedssl.runtime.metrics import Tally

_CRITIC_TEMPERATURE = 0.1
# Which eigenvalues are logged, counted from the largest.
_EIGENVALUES = (1, 2, 3, 4, 5, 6, 8, 12, 16, 24, 32, 48, 64, 128, 256, 512)
# Eigenvalues cost the cube of the width, which a projector may have in tens of thousands.
_MAX_DIMENSIONS = 4096


class EffectiveRank(Measure):
    """Logs how many dimensions the features and the projections really use, and warns of collapse.

    The measure is RankMe (arXiv:2210.02885), as `rank/effective` and `rank/projection`. After round
    0, `rank/collapsed` is 1 if either is under 2, or if the features use under a hundredth of their
    dimensions.

    Args:
        images: How many training images it is measured on.

    Example:
        ```python
        import fedssl

        federation = fedssl.Federation(fedssl.SimCLR(encoder="tiny_cnn"), fedssl.ImageData("demo"))
        measures = [fedssl.callbacks.EffectiveRank(images=500)]
        print(fedssl.Run(federation, rounds=1, measures=measures).fit()["rank/effective"])
        ```
    """

    flag_prefix = "rank."

    def __init__(self, images: Annotated[int, Range(at_least=2)] = 25_600, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.images = images
        self._has_warned = False

    def measure(self, snapshot: Snapshot) -> dict[str, float]:
        data = snapshot.data
        if (data.has_masks or data.has_good_class) and not snapshot.method.adapter.trains:
            return {}  # nothing can collapse, and the head has no use for pooled features
        features = snapshot.features("train", self.images)
        projections = torch.cat([snapshot.method.projector(part) for part in features.split(2048)])
        feature_rank, projection_rank = effective_rank(features), effective_rank(projections)
        features_collapsed = feature_rank < max(min(features.shape) / 100, 2)
        projections_collapsed = projection_rank < min(projections.shape[1] / 2, 2)
        collapsed = snapshot.round > 0 and (features_collapsed or projections_collapsed)
        return {
            "rank/effective": feature_rank,
            "rank/projection": projection_rank,
            "rank/collapsed": float(collapsed),
        }

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_epoch_end(trainer, pl_module)
        collapsed = bool(trainer.callback_metrics.get("rank/collapsed", 0))
        if collapsed and not self._has_warned:
            warning = describe_collapse(method_of(trainer).adapter.trains)
            pl_module.print(f"Warning, round {trainer.current_epoch + 1}: {warning}.")
        self._has_warned = collapsed


class MutualInformation(Measure):
    """Logs a lower bound on the mutual information between two views of an image, in nats.

    As in arXiv:2405.03949, `mi/bound` is the sum of two parts. `mi/local` is the InfoNCE bound
    within a client, whose critic is SimCLR's own, or else cosine / 0.1. `mi/client` is what the
    views share through their client. That part and `verification/accuracy` need user verification
    (a loss that predicts each view's client) with learned vectors. `mi/ceiling` is the most that
    the bound could be, with this batch size and this number of clients.

    Example:
        ```python
        import fedssl

        federation = fedssl.Federation(fedssl.SimCLR(encoder="tiny_cnn"), fedssl.ImageData("demo"))
        measures = [fedssl.callbacks.MutualInformation()]
        print(fedssl.Run(federation, rounds=1, measures=measures).fit()["mi/bound"])
        ```
    """

    def measure(self, snapshot: Snapshot) -> dict[str, float]:
        method, tally = snapshot.method, Tally()
        for batch, features, projections in snapshot.sample_batches:
            z1, z2 = projections.chunk(2)
            if isinstance(method, SimCLR):
                logits = method.logits(z1, z2)
            else:
                logits = cosine_logits(z1, z2, _CRITIC_TEMPERATURE)
            bound, ceiling = info_nce_bound(logits[: len(z1), len(z1) :]), math.log(len(z1))
            tally.add({"mi/local": bound}, 1)
            if isinstance(method.verifier, UserVerification):
                guesses, client = method.verifier.logits(features), int(batch.client)
                identity = identity_bound(guesses, client)
                accuracy = (guesses.argmax(dim=1) == client).float().mean()
                tally.add({"mi/client": identity, "verification/accuracy": accuracy}, 1)
                tally.add({"verification/chance": 1 / guesses.shape[1]}, 1)
                bound, ceiling = bound + identity, ceiling + math.log(guesses.shape[1])
            tally.add({"mi/bound": bound, "mi/ceiling": ceiling}, 1)
        return {name: float(mean) for name, mean in tally.means().items()}


class Geometry(Measure):
    """Logs `geometry/alignment` and `geometry/uniformity` of the projections (arXiv:2005.10242).

    Alignment is the squared distance between two views of an image, on the unit sphere. Uniformity
    is 0 when all images have collapsed to a point, and near -4 when they are spread evenly. For
    both, lower is better.

    Example:
        ```python
        import fedssl

        federation = fedssl.Federation(fedssl.SimCLR(encoder="tiny_cnn"), fedssl.ImageData("demo"))
        measures = [fedssl.callbacks.Geometry()]
        print(fedssl.Run(federation, rounds=1, measures=measures).fit()["geometry/uniformity"])
        ```
    """

    def measure(self, snapshot: Snapshot) -> dict[str, float]:
        z1, z2 = _paired_projections(snapshot)
        stride = math.ceil(len(z1) / 1024)  # uniformity takes every pair of images
        return {
            "geometry/alignment": geometry.alignment(z1, z2),
            "geometry/uniformity": geometry.uniformity(z1[::stride]),
        }


class Spectrum(Measure):
    """Logs some eigenvalues of three matrices, which show dimensions being learned or collapsing.

    `spectrum_features/K` is the K-th largest eigenvalue of the features' covariance, with K in
    three digits. `spectrum_projection/K` is that of the projections' covariance, and
    `spectrum_cross/K` that of the cross-correlation between the two views' projections.

    Example:
        ```python
        import fedssl

        federation = fedssl.Federation(fedssl.SimCLR(encoder="tiny_cnn"), fedssl.ImageData("demo"))
        measures = [fedssl.callbacks.Spectrum()]
        print(fedssl.Run(federation, rounds=1, measures=measures).fit()["spectrum_features/001"])
        ```
    """

    def measure(self, snapshot: Snapshot) -> dict[str, float]:
        z1, z2 = (z[:, :_MAX_DIMENSIONS] for z in _paired_projections(snapshot))
        features = torch.cat([sample.features for sample in snapshot.sample_batches])
        spectra = {
            "features": geometry.covariance_spectrum(features),
            "projection": geometry.covariance_spectrum(z1),
            "cross": geometry.cross_spectrum(z1, z2),
        }
        return {
            f"spectrum_{name}/{k:03}": values[k - 1].item()
            for name, values in spectra.items()
            for k in _EIGENVALUES
            if k <= len(values)
        }


class TargetProgress(Measure):
    """Logs `target/first_share`, the share of its first weights that a target network still holds.

    It is the target's momentum to the power of the number of steps that an average client has
    taken. A value near 1 means that the target is still close to its start. Methods without a
    target network, and federations that reset it, log nothing.

    Example:
        ```python
        import fedssl

        method = fedssl.BYOL(encoder="tiny_cnn", target_state="shared")
        federation = fedssl.Federation(method, fedssl.ImageData("demo"))
        measures = [fedssl.callbacks.TargetProgress()]
        print(fedssl.Run(federation, rounds=1, measures=measures).fit()["target/first_share"])
        ```
    """

    def measure(self, snapshot: Snapshot) -> dict[str, float]:
        method, run = snapshot.method, snapshot.experiment
        if not isinstance(method, MomentumMethod):
            return {}
        if isinstance(run, Pooled):
            steps = float(len(run.draw(0)))
        elif method.target_state == "reset":
            return {}
        else:
            steps = fmean(len(run.plan.batch_sizes(len(client.rows))) for client in run.clients)
            if "target" in method.client_local:  # it then moves only in the client's own rounds
                steps *= run.clients_per_round / len(run.clients)
        return {"target/first_share": method.target_momentum ** (steps * snapshot.round)}


def _paired_projections(snapshot: Snapshot) -> tuple[Tensor, Tensor]:
    """Returns the projections of the sample batches' first views, and of their second."""
    firsts, seconds = zip(*(s.projections.chunk(2) for s in snapshot.sample_batches), strict=True)
    return torch.cat(firsts), torch.cat(seconds)
