"""Stops a run before weights that are not finite can be measured or saved."""

from lightning.pytorch import Callback, LightningModule, Trainer

from fedssl.errors import Diverged
from fedssl.site.weights import norm, weights_of


class FiniteWeights(Callback):
    """A federation checks its clients itself; this covers the server's step and pooled training."""

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not norm(weights_of(pl_module)).isfinite():
            raise Diverged(
                f"round {trainer.current_epoch + 1}: the weights became non-finite; "
                "try a lower --lr or --server.lr, or --precision 32"
            )
