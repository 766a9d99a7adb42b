"""Fine-tunes a whole encoder on labels, starting from a linear probe (LP-FT, arXiv 2202.10054)."""

import copy
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedssl.data import Batches, BatchPlan, Crops, Pixels, Views
from fedssl.errors import UsageError
from fedssl.evaluation.probe import Probe
from fedssl.runtime.seeding import seeded, stream

_BATCH_SIZE = 64


@dataclass(frozen=True)
class FineTuning:
    """The recipe for fine-tuning: AdamW on every weight, with one augmented view of each image.

    Attributes:
        epochs: The number of passes over the labelled images.
        lr: The peak learning rate. It rises over the first tenth of the steps, and then falls to 0.
        views: The augmentations.
        seed: The seed of the batches and the augmentations.
    """

    epochs: int
    lr: float
    views: Views
    seed: int = 0

    def fit(
        self, encoder: nn.Module, probe: Probe, pixels: Pixels, rows: np.ndarray, labels: Tensor
    ) -> nn.Module:
        """Returns a fine-tuned copy of the encoder and probe, from images to logits.

        Args:
            encoder: The encoder to start from.
            probe: The linear probe that was fitted on its features.
            pixels: The uint8 images.
            rows: Which of those to train on.
            labels: The class of every image in `pixels`, not only of those in `rows`.
        """
        model = copy.deepcopy(nn.Sequential(encoder, probe)).requires_grad_().train()
        rng, device = stream(self.seed, "fine-tuning"), probe.weight.device
        steps = BatchPlan(_BATCH_SIZE, self.epochs).draw(rows, rng)
        optimizer = torch.optim.AdamW(model.parameters(), self.lr)
        rates = np.interp((np.arange(len(steps)) + 0.5) / len(steps), [0, 0.1, 1], [0, 1, 0])
        batches = Batches(pixels, steps, self.views, rng, labels=labels, crops=[Crops(count=1)])
        with seeded(self.seed, "fine-tuning"):
            for batch, rate in zip(batches, rates, strict=True):
                optimizer.param_groups[0]["lr"] = self.lr * rate
                loss = F.cross_entropy(model(batch.views[0].to(device)), batch.labels.to(device))
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
        if not all(weight.isfinite().all() for weight in model.parameters()):
            raise UsageError(f"fine-tuning diverged: lower --finetune_lr from {self.lr}")
        return model.eval()
