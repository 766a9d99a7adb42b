"""The server's federation in a deployment, whose clients run on their own machines."""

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
    """The server's federation of real sites, which adds sites that connect after the start.

    It also takes the options of `Federated`.

    Args:
        link: Reaches the sites.
        roster: The sites of the run so far.
        terms: What the run asks of each site.
        keep: The share of its images that each site trains on.
        roster_file: Where to note the sites that join. With None, none may.
        opened: The masked sums that this run has begun to unmask.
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
        """Waits for enough sites, and adds those that have connected since the last round.

        A resumed run takes each in at the same round as before.
        """
        self._report_progress()
        # Without this wait, the rounds would run out while too few sites are there.
        needed = [step.min_replies(self.clients_per_round) for step in self.update_steps()]
        self.link.wait_for(max(1, *needed))
        with suppress(EverySiteFailed):  # the round then waits for them
            self.link.greet()
        # A round that is run again after a resume must have the sites that it had.
        if not self.opened.has_round(self.current_epoch + 1):
            self._invite_new_sites()
        count = self.roster.count_at(self.current_epoch)
        if count > len(self.clients):
            if self.clients_per_round == len(self.clients):
                self.clients_per_round = count
            self.clients = self.roster.clients(self.keep)[:count]
            self.data.site_names = self.roster.names

    def identity(self) -> dict[str, int]:
        """Returns a checksum of the run's first sites, which a resumed run must match."""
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
        """Raises `UsageError`, as a client's own model never leaves its site."""
        raise cannot_carry(self.algorithm, "the models that it saves stay at the sites")

    def _report_progress(self) -> None:
        """Tells `status.sh` the round, and the time left at the pace since this process began."""
        done, rounds, now = self.current_epoch, self.trainer.max_epochs or 0, time.monotonic()
        self._first_round = self._first_round or (done, now)
        done_at_start, started = self._first_round
        seconds_left = None
        if done > done_at_start:
            seconds_left = (now - started) / (done - done_at_start) * (rounds - done)
        self.link.report(round=done + 1, rounds=rounds, seconds_left=seconds_left)

    def _invite_new_sites(self) -> None:
        """Tries to add each site that is online, is not in the roster, and was not turned away."""
        known = set(map(name_key, self.roster.names))
        for node, name in self.link.online().items():
            if name_key(name) not in known and node not in self._turned_away:
                known.add(name_key(name))
                self._invite(node, name)

    def _invite(self, node: int, name: str) -> None:
        """Adds a new site to the roster, if the run allows that and the site is ready."""
        obstacle, site = self._obstacle_to_joining(), printable(name)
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

    def _obstacle_to_joining(self) -> str | None:
        """Returns why no site can join this run after its start, or None if one can."""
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
    """Records only which round's state each client has, since the files are at the sites."""

    def load(self, client_index: int) -> Weights | None:
        return None

    def state_dict(self) -> dict[str, Any]:
        return {"rounds": dict(self.rounds)}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.rounds, self.checkpointed = dict(saved["rounds"]), dict(saved["rounds"])
