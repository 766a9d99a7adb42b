"""Notes that a private round is paid for, before anything of it can leave."""

from lightning.pytorch import Callback, LightningModule, Trainer

from fedssl.exchange.privacy.account import Account
from fedssl.storage.ledger import Spent


class Ledger(Callback):
    """A round that a crash cut short is not repeated, as that would spend its part twice."""

    def __init__(self, spent: Spent, account: Account) -> None:
        self.spent, account.spent_before = spent, spent.rounds

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.current_epoch < self.spent.rounds:
            pl_module.print(
                f"Round {trainer.current_epoch + 1} was cut short after its budget was spent, so "
                "it changes nothing."
            )
        elif trainer.is_global_zero:
            self.spent.rounds = trainer.current_epoch + 1
            self.spent.write()
