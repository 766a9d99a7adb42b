"""What stands between a site's answer and the server."""

from collections.abc import Sequence
from dataclasses import dataclass

from fedssl.errors import UsageError
from fedssl.exchange.privacy.account import Account
from fedssl.exchange.query import Query
from fedssl.exchange.steps.base import UpdateStep
from fedssl.exchange.steps.compressing import Compressing
from fedssl.exchange.steps.secure_sum import SecureSum
from fedssl.exchange.steps.sums import ExactSum, WeightedMean


@dataclass(frozen=True)
class Protection:
    """The same for every query of a run, so that none can go around it."""

    account: Account | None = None
    compressing: Compressing | None = None
    secure_sum: SecureSum | None = None

    def steps(self, query: Query) -> Sequence[UpdateStep]:
        """In the order that a site applies them."""
        steps = list(query.steps)
        if query.is_question:
            if not query.is_summed:
                return []
            if self.account and not query.is_noised:
                raise UsageError(f"--privacy has no budget for the question {query.name}")
            steps = [ExactSum()]
        elif self.account:
            steps = [step for step in steps if not isinstance(step, WeightedMean)]
            steps += self.account.steps(query)
        if self.compressing and query.is_update:
            steps.append(self.compressing)
        return [*steps, self.secure_sum] if self.secure_sum else steps
