"""Chooses the steps that stand between a site's answer and the server."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from fedssl.errors import UsageError
from fedssl.exchange.privacy.account import Account
from fedssl.exchange.query import Query
from fedssl.exchange.steps.base import UpdateStep
from fedssl.exchange.steps.compressing import Compressing
from fedssl.exchange.steps.secure_sum import SecureSum
from fedssl.exchange.steps.sums import WeightedMean


@dataclass(frozen=True)
class Protection:
    """A run's differential privacy, compression and secure aggregation.

    Every query of the run gets its steps from here, so that none can go around them.

    Attributes:
        account: The privacy account, which clips and noises answers; None without --privacy.
        compressing: The step that makes updates smaller; None without --compression.
        secure_sum: The step that prepares answers for masks; None without --secure_aggregation.
    """

    account: Account | None = None
    compressing: Compressing | None = None
    secure_sum: SecureSum | None = None

    def admit(self, query: Query, clients: Sequence[int]) -> None:
        """Charges the query to the privacy account, which refuses one that it has not budgeted."""
        if self.account and query.spends_run_budget:
            self.account.admit(query, list(clients))

    def steps(self, query: Query) -> Sequence[UpdateStep]:
        """Returns the steps that a site applies to its answer to this query, in order.

        The query's own steps come first, and then privacy, compression and secure aggregation.
        """
        if not query.is_protected:
            return []
        steps, is_noised = list(query.steps), False
        if self.account and query.spends_run_budget:
            # The account takes the mean itself, after it has clipped.
            steps = [step for step in steps if not isinstance(step, WeightedMean)]
            steps += self.account.steps(query, self.secure_sum)
            is_noised = self.account.is_noised_at_sites(self.secure_sum)
        elif self.account and not query.is_noised:
            raise UsageError(f"--privacy has no budget for the question {query.name}")
        if self.compressing and query.is_update:
            steps.append(replace(self.compressing, is_noised=is_noised))
        if self.secure_sum:
            update = query.name if query.is_update else None
            steps.append(replace(self.secure_sum, is_noised=is_noised, update=update))
        return steps

    def float16_names(self, query: Query) -> Collection[str]:
        """Returns the names of the weights that go down to the sites as float16."""
        if self.secure_sum and self.secure_sum.bits == 16 and query.allows_float16:
            return self.secure_sum.trained
        return ()
