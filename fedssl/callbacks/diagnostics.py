"""Why a run learns or does not, measured without labels."""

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
_EIGENVALUES = (1, 2, 3, 4, 5, 6, 8, 12, 16, 24, 32, 48, 64, 128, 256, 512)
# Eigenvalues cost the cube of the width, which a projector may have in tens of thousands.
_MOST_DIMENSIONS = 4096


class EffectiveRank(Measure):
    """Logs RankMe of the features as `rank/effective`, and of projections as `rank/projection`.

    `rank/collapsed` is 1, with a warning, if either is under 2, or if the features use under a
    hundredth of their dimensions.

    Args:
        images: How many training images it is measured on.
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
        ranks = effective_rank(features), effective_rank(projections)
        least = max(min(features.shape) / 100, 2), min(projections.shape[1] / 2, 2)
        collapsed = snapshot.round > 0 and (ranks[0] < least[0] or ranks[1] < least[1])
        return {
            "rank/effective": ranks[0],
            "rank/projection": ranks[1],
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
    """Logs `mi/bound` on the information between two views, its parts and `mi/ceiling`.

    The critic is the method's own, or else cosine / 0.1. `mi/client` and
    `verification/accuracy` need user verification with learned vectors.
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
    """Logs `geometry/alignment` and `geometry/uniformity` of the projections."""

    def measure(self, snapshot: Snapshot) -> dict[str, float]:
        z1, z2 = _paired_projections(snapshot)
        return {
            "geometry/alignment": geometry.alignment(z1, z2),
            "geometry/uniformity": geometry.uniformity(z1[:: math.ceil(len(z1) / 1024)]),
        }


class Spectrum(Measure):
    """Logs the k-th eigenvalue, for some k, as `spectrum_features/k`, `spectrum_projection/k`
    and `spectrum_cross/k`: of the two covariances, and of the views' cross-correlation."""

    def measure(self, snapshot: Snapshot) -> dict[str, float]:
        z1, z2 = (z[:, :_MOST_DIMENSIONS] for z in _paired_projections(snapshot))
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
    """Logs `target/first_share`: the weight that a target still gives its first copy, after the
    steps that the mean client is expected to have taken."""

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
            if "target" in method.client_local:
                steps *= run.clients_per_round / len(run.clients)
        return {"target/first_share": method.target_momentum ** (steps * snapshot.round)}


def _paired_projections(snapshot: Snapshot) -> tuple[Tensor, Tensor]:
    firsts, seconds = zip(*(s.projections.chunk(2) for s in snapshot.sample_batches), strict=True)
    return torch.cat(firsts), torch.cat(seconds)
