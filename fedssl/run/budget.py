"""A run's length in images, so that federations of different sizes train equally much."""

from fedssl.errors import UsageError
from fedssl.federation import Federated, Pooled


def rounds_for(budget: int, experiment: Federated | Pooled) -> int:
    """From the images of a mean round, because schedules must know the last round in advance."""
    if isinstance(experiment, Pooled):
        images = float(experiment.images_per_epoch or sum(map(len, experiment.assignment.members)))
    elif experiment.privacy:
        raise UsageError(
            "--privacy cannot cover --image_budget, as the number of rounds would tell how many "
            "images the clients hold: give --rounds"
        )
    else:
        images = experiment.images_per_round() * (1 - experiment.dropout)
    if not 0 < images <= 2 * budget:
        raise UsageError(
            f"--image_budget {budget} fits no round, as one sees {images:,.0f} images: change it, "
            "or give --rounds"
        )
    return max(round(budget / images), 1)
