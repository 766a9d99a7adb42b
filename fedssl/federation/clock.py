"""A simulated clock, on which each client trains and transfers at a pace of its own."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fedssl.errors import UsageError
from fedssl.runtime.seeding import stream
from fedssl.site.messages import Client

_DEFAULT_SPEED, _DEFAULT_SPREAD = 100.0, 2.0
_BYTES_IN_A_MEGABIT = 125_000


@dataclass
class Clock:
    """Knows how long each client's visit takes, and how long the run has taken so far.

    A visit is a client's whole turn in a round: it receives the weights, trains, and sends its
    update.

    Attributes:
        training_seconds: For each of the K clients, the time for which it trains in a visit.
        bandwidths: For each client, the bytes that it moves in a second, in either direction.
        traffic: The bytes that a visit is expected to move: the mean of the last round's visits.
        deadline: The most seconds for which a synchronous round waits for its clients.
        now: The seconds from the start of the run to the end of its last round.
    """

    training_seconds: np.ndarray
    bandwidths: np.ndarray
    traffic: float
    deadline: float = np.inf
    now: float = 0.0

    @classmethod
    def drawn(
        cls,
        images: Sequence[int],
        traffic: float,
        seed: int,
        speed: float | None,
        bandwidth: float | None,
        spread: float | None,
        deadline: float | None,
    ) -> "Clock":
        """Returns a clock whose clients have independent log-normal speeds and bandwidths.

        Args:
            images: For each client, how many images it trains on in a visit.
            traffic: The bytes that a visit is expected to move in the first round.
            seed: Fixes the draws.
            speed: The images that the median client trains on in a second.
            bandwidth: The median client's megabits a second. Without it, transfers take no time.
            spread: The factor between the median and a client one standard deviation from it.
            deadline: The most seconds for which a round waits.
        """
        z_scores = stream(seed, "clock").standard_normal((2, len(images)))
        speed_factors, bandwidth_factors = (spread or _DEFAULT_SPREAD) ** z_scores
        training_seconds = np.array(images) / ((speed or _DEFAULT_SPEED) * speed_factors)
        bandwidths = (bandwidth or np.inf) * _BYTES_IN_A_MEGABIT * bandwidth_factors
        return cls(training_seconds, bandwidths, traffic, deadline or np.inf)

    @property
    def visit_seconds(self) -> np.ndarray:
        """For each client, the time from sending it the weights to having its update."""
        return self.training_seconds + self.traffic / self.bandwidths

    def check_deadline(self) -> None:
        """Refuses a deadline that no client can meet."""
        quickest = self._seconds_against_deadline().min()
        if quickest > self.deadline:
            raise UsageError(
                f"no client can meet --deadline {self.deadline:g}, as the quickest takes "
                f"{quickest:.3g} s: raise it"
            )

    def late(self, cohort: Sequence[Client]) -> set[Client]:
        """Returns the clients of the cohort that will miss the deadline."""
        seconds = self._seconds_against_deadline()
        return {client for client in cohort if seconds[client] > self.deadline}

    def end_of_wait(self, cohort: Sequence[Client]) -> float:
        """Returns the time at which a round that starts now has heard from all, or gives up."""
        slowest = float(self.visit_seconds[list(cohort)].max())
        return self.now + min(slowest, self.deadline)

    def end_round(self, time: float, cohort_size: int, totals: Mapping[str, float]) -> None:
        """Moves the clock on to `time`, and learns the bytes of a visit from the round's totals."""
        self.now = time
        if replies := totals["train/clients"]:
            bytes_down = totals["comm/bytes_down"] / cohort_size
            self.traffic = bytes_down + totals["comm/bytes_up"] / replies

    def state_dict(self) -> dict[str, float]:
        return {"now": self.now, "traffic": self.traffic}

    def load_state_dict(self, saved: Mapping[str, float]) -> None:
        self.now, self.traffic = saved["now"], saved["traffic"]

    def _seconds_against_deadline(self) -> np.ndarray:
        """Returns the visits' times, without transfers while their bytes are still a guess."""
        is_first_round = self.now == 0
        return self.training_seconds if is_first_round else self.visit_seconds
