"""Notes that a private round is paid for, before anything of it can leave."""

import json
from pathlib import Path

from lightning.pytorch import Callback, LightningModule, Trainer

from fedssl.errors import UsageError
from fedssl.exchange.privacy import Account
from fedssl.runtime.files import check_format, replacing

_FORMAT_VERSION = 1


class Ledger(Callback):
    """A round that a crash cut short is not repeated, as that would spend its part twice."""

    def __init__(self, path: Path, account: Account) -> None:
        self.path = path
        try:
            stored = json.loads(path.read_bytes()) if path.exists() else {}
        except ValueError as error:
            raise UsageError(f"{path} is damaged ({error}): restore it") from error
        check_format(path, stored.get("format_version", 1), _FORMAT_VERSION)
        account.spent_before = self.spent = stored.get("rounds", 0)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.current_epoch < self.spent:
            pl_module.print(
                f"Round {trainer.current_epoch + 1} was cut short after its budget was spent, so "
                "it changes nothing."
            )
        elif trainer.is_global_zero:
            with replacing(self.path) as file:
                entry = {"rounds": trainer.current_epoch + 1, "format_version": _FORMAT_VERSION}
                file.write(json.dumps(entry).encode() + b"\n")
