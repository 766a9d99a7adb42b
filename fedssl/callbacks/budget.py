"""Records that a round under differential privacy has spent its part of the privacy budget."""

from lightning.pytorch import Callback, LightningModule, Trainer

from fedssl.exchange.privacy.account import Account
from fedssl.storage.ledger import Spent


class BudgetKeeper(Callback):
    """Records a round's privacy budget as spent, in the run folder, before the round begins.

    A round that a crash cut short is not repeated on a resume, as that would spend its part twice.

    Args:
        spent: The run folder's record of what has been spent.
        account: The federation's privacy account. It is told which rounds are spent already.
    """

    def __init__(self, spent: Spent, account: Account) -> None:
        self.spent = spent
        account.spent_before = spent.rounds

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.current_epoch < self.spent.rounds:
            pl_module.print(
                f"Round {trainer.current_epoch + 1} was cut short after its budget was spent, so "
                "it changes nothing."
            )
        elif trainer.is_global_zero:
            self.spent.rounds = trainer.current_epoch + 1
            self.spent.write()
