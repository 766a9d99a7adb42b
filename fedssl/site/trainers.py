"""Parts of Lightning, changed where the stock ones assume a single long fit.

A federation makes thousands of short fits. This is the only file that uses Lightning's internals.
"""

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
    """Stops the Trainer from handling signals, and returns it.

    Lightning's handler of SIGTERM exits with status 0 and nothing saved, and hangs if only one rank
    gets the signal.
    """
    trainer._signal_connector = _NoHandlers(trainer)
    return trainer


def rewind(trainer: Trainer) -> None:
    """Makes a finished Trainer count from zero. Otherwise its next fit would take no step."""
    steps = trainer.fit_loop.epoch_loop
    for progress in (
        trainer.fit_loop.epoch_progress,
        steps.batch_progress,
        steps.scheduler_progress,
        steps.automatic_optimization.optim_progress,
        steps.manual_optimization.optim_step_progress,
    ):
        progress.reset()


class StayOnDevice(SingleDeviceStrategy):
    """The Lightning strategy of a client's fit, which never moves the model between devices.

    The model must be on its device already. The strategy also averages the gradients of the
    processes that share a batch.
    """

    def __init__(self, device: torch.device, sharing_batches: Ranks) -> None:
        super().__init__(device)
        self.sharing_batches = sharing_batches

    def count_batches_on_host(self, trainer: Trainer) -> None:
        """Keeps the number of batches on the CPU.

        Lightning would put it on the device and read it back, which makes the CPU wait six times
        in each fit.
        """
        loop = trainer.fit_loop
        loop.setup_data = partial(self._on_host, loop.setup_data)  # type: ignore[method-assign]

    def _on_host(self, function: Callable[[], None]) -> None:
        """Calls `function` while the strategy's device is set to the CPU."""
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
    """The strategy of a whole run: Lightning's launchers and process group, but no DDP wrapper.

    Every rank starts from the same weights, so this broadcasts nothing.
    """

    def configure_ddp(self) -> None:
        pass

    def post_backward(self, closure_loss: Tensor) -> None:
        assert self.lightning_module is not None
        average_gradients(self.lightning_module, Ranks.of(self.lightning_module.trainer))


class CacheKeepingCUDA(CUDAAccelerator):
    """Keeps the CUDA allocator's cache, which the stock accelerator empties around every fit."""

    def setup(self, trainer: Trainer) -> None:
        pass

    def teardown(self) -> None:
        pass


class _NoHandlers(_SignalConnector):
    """Stands in for Lightning's connector, and installs no signal handlers."""

    def register_signal_handlers(self) -> None:
        pass
