"""A federation whose clients are played by their own machines."""

import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fedssl.data.sources.listing import name_key
from fedssl.errors import UsageError
from fedssl.exchange.query import Query
from fedssl.federation import Average, Client, Federated, Weights
from fedssl.federation.shortcuts import overrides
from fedssl.flower.link import EverySiteFailed, Link
from fedssl.flower.opened import Opened
from fedssl.flower.records import COUNT
from fedssl.flower.roster import Roster
from fedssl.flower.terms import Terms
from fedssl.flower.transport import FlowerTransport, cannot_carry
from fedssl.flower.wire import Payload
from fedssl.methods import Method
from fedssl.models.heads import UserVerification
from fedssl.runtime.text import printable
from fedssl.site.client_states import ClientStates
from fedssl.site.site import SiteTask


class Coordinator(Federated):
    """It knows who the sites are, and takes in those that come later.

    Args:
        keep: The share of its images that each trains on.
        roster_file: Where to note the sites that join. With None, none may.
        opened: The masked sums that this run has begun to open.
    """

    is_deployed = True

    def __init__(
        self,
        link: Link,
        roster: Roster,
        terms: Terms,
        keep: float,
        roster_file: Path | None,
        opened: Opened,
        **kwargs: Any,
    ) -> None:
        super().__init__(clients=roster.founders().clients(keep), **kwargs)
        self.link, self.roster, self.terms = link, roster, terms
        self.keep, self.roster_file = keep, roster_file
        self.opened = opened
        self.transport = FlowerTransport(link, self, roster, terms, opened)
        self._turned_away: set[int] = set()
        self._first_round: tuple[int, float] | None = None

    def on_train_epoch_start(self) -> None:
        """Take in the sites that have come. A resumed run takes each in at the same round."""
        self._report_progress()
        # Or the rounds would run out with too few there.
        self.link.wait_for(
            max(1, *(step.min_replies(self.clients_per_round) for step in self.update_steps()))
        )
        with suppress(EverySiteFailed):  # the round then waits for them
            self.link.greet()
        known = set(map(name_key, self.roster.names))
        # A round that is played again after a resume must have the sites that it had.
        is_repeated = self.opened.has_round(self.current_epoch + 1)
        for node, name in () if is_repeated else self.link.online().items():
            if name_key(name) not in known and node not in self._turned_away:
                known.add(name_key(name))
                self._consider(node, name)
        count = self.roster.count_at(self.current_epoch)
        if count > len(self.clients):
            if self.clients_per_round == len(self.clients):
                self.clients_per_round = count
            self.clients = self.roster.clients(self.keep)[:count]
            self.data.site_names = self.roster.names

    def identity(self) -> dict[str, int]:
        return {"data_fingerprint": self.roster.fingerprint()}

    def query_of(self, task: SiteTask) -> Query:
        """Returns the task's query, and refuses a task that a site could not look up by name."""
        query = super().query_of(task)
        declared = self.query_named(query.name)
        if declared is None or declared.answer != task:
            raise UsageError(
                f"the sites cannot run {query.name} of --algorithm "
                f"{type(self.algorithm).__name__}: "
                "make it a method of that class, and name it in the class's site_tasks"
            )
        return query

    def make_states(self) -> ClientStates:
        return StatesAtSites(None, self.ranks)

    def client_model(self, client: Client) -> Method:
        raise cannot_carry(self.algorithm, "the models that it saves stay at the sites")

    def _report_progress(self) -> None:
        done, rounds, now = self.current_epoch, self.trainer.max_epochs or 0, time.monotonic()
        first, began = self._first_round = self._first_round or (done, now)
        left = (now - began) / (done - first) * (rounds - done) if done > first else None
        self.link.report(round=done + 1, rounds=rounds, seconds_left=left)

    def _consider(self, node: int, name: str) -> None:
        obstacle, site = self._against_joining(), printable(name)
        asked = {name: Payload({"terms": asdict(self.terms)})}
        if obstacle:
            self._turned_away.add(node)
            print(f"Site {site} cannot join, as {obstacle}.", flush=True)
        elif reply := self.link.ask(COUNT, asked, 0).get(name):
            assert self.roster_file is not None
            self.roster = self.roster.joined_by(name, reply.facts["images"], self.current_epoch)
            self.roster.write(self.roster_file)
            print(f"Site {site} joins in round {self.current_epoch + 1}.", flush=True)
        else:  # reading its images may take longer than a round's deadline
            print(f"Site {site} is not ready, and is asked again in the next round.", flush=True)

    def _against_joining(self) -> str | None:
        obstacles = {
            "join is false in run.toml": self.roster_file is None,
            "--privacy counts on a fixed number of clients": self.privacy,
            "the --algorithm counts on a fixed set of clients": overrides(
                self.algorithm, Average, "run_round", "send", "aggregate"
            ),
            "each client has a learned vector; use --method.user_vectors moments": isinstance(
                getattr(self.method, "verifier", None), UserVerification
            ),
        }
        return next((reason for reason, applies in obstacles.items() if applies), None)


class StatesAtSites(ClientStates):
    """Which round's state each client has. The files are at the sites."""

    def load(self, client: int) -> Weights | None:
        return None

    def state_dict(self) -> dict[str, Any]:
        return {"rounds": dict(self.rounds)}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.rounds, self.checkpointed = dict(saved["rounds"]), dict(saved["rounds"])
