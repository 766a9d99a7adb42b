"""Measures a contrastive loss's temperature, and how it spreads the loss over the negatives."""

import numpy as np
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from fedssl.callbacks.measure import Measure
from fedssl.callbacks.snapshot import Snapshot, method_of
from fedssl.evaluation.information import negative_hardness
from fedssl.methods import Method, SimCLR
from fedssl.runtime.metrics import Tally, publish

_PERCENTILES = (5, 25, 50, 75, 95)


class TemperatureDynamics(Measure):
    """Logs the temperature, and how much a few hard negatives dominate the loss.

    It logs `temperature/mean` in every round. For SimCLR and its subclasses, each evaluation adds
    two means over the softmax of a batch's negatives: its entropy, `temperature/entropy`, and the
    share of the hardest negative, `temperature/hardest_share`. Where each image has a temperature
    of its own, an evaluation also logs their percentiles and their mean in each class.

    Example:
        ```python
        import fedssl

        federation = fedssl.Federation(fedssl.SimCLR(encoder="tiny_cnn"), fedssl.ImageData("demo"))
        measures = [fedssl.callbacks.TemperatureDynamics()]
        print(fedssl.Run(federation, rounds=1, measures=measures).fit()["temperature/entropy"])
        ```
    """

    def measure(self, snapshot: Snapshot) -> dict[str, float]:
        method = snapshot.method
        per_image = None
        if "temperatures" in method.per_image:
            per_image = snapshot.per_image("temperatures")
            metrics = _distribution(snapshot, per_image)
        else:
            metrics = _shared_temperature(method)
        if not isinstance(method, SimCLR):
            return metrics
        tally = Tally()
        for batch, _, projections in snapshot.sample_batches:
            logits = method.logits(*projections.chunk(2))
            if per_image is not None:
                logits = logits * method.temperature / per_image[batch.indices].repeat(2)[:, None]
            entropy, share = negative_hardness(logits)
            tally.add({"temperature/entropy": entropy, "temperature/hardest_share": share}, 1)
        return metrics | {name: float(mean) for name, mean in tally.means().items()}

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        publish(trainer, trainer.current_epoch + 1, _shared_temperature(method_of(trainer)))
        super().on_train_epoch_end(trainer, pl_module)


def _shared_temperature(method: Method) -> dict[str, float]:
    """Returns `temperature/mean` if the method has one temperature for all images, else nothing."""
    if "temperatures" in method.per_image:
        return {}
    temperature = getattr(method, "temperature", None)
    if isinstance(temperature, Tensor):
        temperature = temperature.mean().item()
    return {} if temperature is None else {"temperature/mean": temperature}


def _distribution(snapshot: Snapshot, temperatures: Tensor) -> dict[str, float]:
    """Returns the mean and percentiles of the images' temperatures, and each class's mean."""
    snapshot.log_histogram("temperature/histogram", temperatures)
    values, labels = temperatures.cpu().double().numpy(), snapshot.data.train.labels.numpy()
    return {
        "temperature/mean": values.mean(),
        **{f"temperature/p{p:02}": float(np.percentile(values, p)) for p in _PERCENTILES},
        **{
            f"temperature_by_class/{snapshot.data.classes[label]}": values[labels == label].mean()
            for label in np.unique(labels[labels >= 0])
        },
    }
