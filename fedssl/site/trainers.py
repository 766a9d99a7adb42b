"""Lightning parts, changed where the stock ones assume a single long fit."""

from collections.abc import Callable
from functools import partial

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.accelerators import CUDAAccelerator
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from lightning.pytorch.trainer.connectors.signal_connector import _SignalConnector
from torch import Tensor

from fedssl.runtime.ranks import Ranks
from fedssl.site.loss_runners import average_gradients


def leave_signals_alone(trainer: Trainer) -> Trainer:
    """Lightning's SIGTERM handler exits with status 0 unsaved, and hangs if one rank gets it."""
    trainer._signal_connector = _NoHandlers(trainer)
    return trainer


def rewind(trainer: Trainer) -> None:
    """Make a finished Trainer count from zero; otherwise its next fit would take no step."""
    steps = trainer.fit_loop.epoch_loop
    for progress in (
        trainer.fit_loop.epoch_progress,
        steps.batch_progress,
        steps.scheduler_progress,
        steps.automatic_optimization.optim_progress,
        steps.manual_optimization.optim_step_progress,
    ):
        progress.reset()


class Resident(SingleDeviceStrategy):
    """For a client's fit: the model is on the device before, and stays there after."""

    def __init__(self, device: torch.device, sharing_batches: Ranks) -> None:
        super().__init__(device)
        self.sharing_batches = sharing_batches

    def count_batches_on_host(self, trainer: Trainer) -> None:
        """Lightning puts their number on the device and reads it back: six waits a fit."""
        loop = trainer.fit_loop
        loop.setup_data = partial(self._on_host, loop.setup_data)  # type: ignore[method-assign]

    def _on_host(self, function: Callable[[], None]) -> None:
        device, self._root_device = self.root_device, torch.device("cpu")
        try:
            function()
        finally:
            self._root_device = device

    def model_to_device(self) -> None:
        pass

    def post_backward(self, closure_loss: Tensor) -> None:
        assert self.lightning_module is not None
        average_gradients(self.lightning_module, self.sharing_batches)

    def teardown(self) -> None:
        self.optimizers = []
        self.lr_scheduler_configs = []


class OneProcessGroup(DDPStrategy):
    """For the whole run: Lightning's launchers and process group, with no DDP wrapper.

    Every rank builds the same weights from the seed, so nothing needs broadcasting.
    """

    def configure_ddp(self) -> None:
        pass

    def post_backward(self, closure_loss: Tensor) -> None:
        assert self.lightning_module is not None
        average_gradients(self.lightning_module, Ranks.of(self.lightning_module.trainer))


class CacheKeepingCUDA(CUDAAccelerator):
    """The stock accelerator empties the allocator's cache before and after every fit."""

    def setup(self, trainer: Trainer) -> None:
        pass

    def teardown(self) -> None:
        pass


class _NoHandlers(_SignalConnector):
    def register_signal_handlers(self) -> None:
        pass
