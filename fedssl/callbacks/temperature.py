"""What the temperature is, and what it does to the negatives."""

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
    """Logs `temperature/mean` every round, and when it measures, `temperature/entropy` and
    `temperature/hardest_share` of the softmax over a batch's negatives.

    Where each image has a temperature of its own, measuring also logs their distribution.
    """

    def measure(self, snapshot: Snapshot) -> dict[str, float]:
        method = snapshot.method
        own = snapshot.per_image("temperatures") if "temperatures" in method.per_image else None
        metrics = _shared_temperature(method) if own is None else _distribution(snapshot, own)
        if not isinstance(method, SimCLR):
            return metrics
        tally = Tally()
        for batch, _, projections in snapshot.sample_batches:
            logits = method.logits(*projections.chunk(2))
            if own is not None:
                logits = logits * method.temperature / own[batch.indices].repeat(2)[:, None]
            entropy, share = negative_hardness(logits)
            tally.add({"temperature/entropy": entropy, "temperature/hardest_share": share}, 1)
        return metrics | {name: float(mean) for name, mean in tally.means().items()}

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        publish(trainer, trainer.current_epoch + 1, _shared_temperature(method_of(trainer)))
        super().on_train_epoch_end(trainer, pl_module)


def _shared_temperature(method: Method) -> dict[str, float]:
    if "temperatures" in method.per_image:
        return {}
    temperature = getattr(method, "temperature", None)
    if isinstance(temperature, Tensor):
        temperature = temperature.mean().item()
    return {} if temperature is None else {"temperature/mean": temperature}


def _distribution(snapshot: Snapshot, temperatures: Tensor) -> dict[str, float]:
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
