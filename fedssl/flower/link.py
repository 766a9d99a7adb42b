"""Sends messages to the sites by name, waits for their replies, and tries again after failures.

A node is Flower's number for one connected site, and a grid is Flower's interface for sending
messages to nodes. To greet a node is to ask for its name and version. An exchange is one query to
the sites, with their replies. A site that fails in an exchange earns strikes, and one that has
three is no longer waited for in that exchange.
"""

import itertools
import math
import os
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from flwr.app import Message as Envelope

from fedssl.data.sources.listing import name_key
from fedssl.errors import UsageError
from fedssl.flower.internals import SUPERLINK_NODE_ID, ErrorCode, TaskIdentity
from fedssl.flower.records import HELLO, UPLOAD_BROKE_OFF
from fedssl.flower.spool import Spool
from fedssl.flower.wire import Payload
from fedssl.options.limits import Count, NonNegative, Positive, Range, Share, check_fields
from fedssl.runtime.text import listed, printable
from fedssl.version import __version__

MAJORITY = 0.51
# An exchange is no longer tried again for the sake of a site that has this many strikes.
_MAX_STRIKES = 3
_LONGEST_PAUSE = 30
_SECONDS_BETWEEN_LOOKS = 0.2


class _Fault(NamedTuple):
    """Why a site gave no reply, and its strikes: 0 for an outage, 3 for a refusal, else 1."""

    cause: str
    strikes: int


class Needs(NamedTuple):
    """What an exchange needs in order to succeed: that `enough` of these `sites` take part."""

    sites: Collection[str]
    enough: int


class EverySiteFailed(UsageError):
    """Raised when every site that is online has failed to answer the last message sent to it."""


class SitesKeepFailing(UsageError):
    """Raised when sites that a run needs refuse or keep failing, so a restart would not help."""


_FAULTS = {
    ErrorCode.INVALID_FAB: _Fault(
        "refused the app: its --trusted-entities accepts only signed apps, and no local one",
        _MAX_STRIKES,
    ),
    ErrorCode.CLIENT_APP_CRASHED: _Fault(
        "crashed, or ran out of memory: see the site's own log", 1
    ),
    ErrorCode.MESSAGE_UNAVAILABLE: _Fault("did not get its message in time", 1),
    ErrorCode.NODE_UNAVAILABLE: _Fault("went offline", 0),
    ErrorCode.REPLY_MESSAGE_UNAVAILABLE: _Fault("lost its message, or started again", 0),
    UPLOAD_BROKE_OFF: _Fault(
        "could not finish its upload. If that happens each time, let the proxy in between take "
        "requests of 1 MiB",
        0,
    ),
}
_PULLED_AT_ONCE = 2  # and so held in memory


@dataclass(frozen=True, kw_only=True)
class Rules:
    """The settings of `run.toml`, which say how the server waits for its sites.

    Attributes:
        flags: The run's flags, as for `fedssl train`.
        sites: How many sites to wait for at the start.
        timeout: The most seconds to wait for the sites, for a reply, or for a site to come back.
        quorum: The share of the sites that must reply to each message.
        deadline: The seconds after which an exchange closes if it has its quorum; 0 for none.
        join: Whether sites that come later take part.
        at_once: The most sites that work on a message at a time; 0 for all.
        retry: Whether an exchange that falls short waits and is tried again.
    """

    flags: str = ""
    sites: Count[int] = 3
    timeout: Positive[float] = 3600
    quorum: Share[float] = MAJORITY
    deadline: NonNegative[float] = 0
    join: bool = True
    at_once: NonNegative[int] = 0
    retry: bool = True

    def __post_init__(self) -> None:
        check_fields(self)
        Range(at_most=self.timeout).check("deadline", self.deadline)


class Link:
    """The server's connection to the sites.

    Args:
        grid: A `RunGrid`, which knows each node's name by its key, or Flower's own grid.
        rules: How long to wait, and for how many.
    """

    def __init__(self, grid: Any, rules: Rules) -> None:
        self.grid, self.rules = grid, rules
        self._names: dict[int, str] = {}  # of the nodes that have been greeted
        self._failing: set[int] = set()  # the nodes that did not answer their last message
        self._turned_away: dict[int, str] = {}  # with the reason for each
        self._strikes: Counter[str] = Counter()  # by site, in the present exchange
        self._given_up: set[str] = set()  # the sites that stayed away for a whole timeout
        self._progress: dict[str, Any] = {"pid": os.getpid()}

    def begin(self) -> None:
        """Starts a new run on a `RunGrid`, which ends any earlier run there.

        It does nothing on Flower's own grid, which already has a run.
        """
        if hasattr(self.grid, "begin"):
            self.grid.begin()
            # Flower makes no message without these. The grid puts in its own run.
            TaskIdentity.run_id, TaskIdentity.task_id = 0, 0
            TaskIdentity.node_id = SUPERLINK_NODE_ID

    def report(self, **progress: Any) -> None:
        """Sends the run's progress to the `RunGrid` if it has changed, for `status.sh` to show."""
        if hasattr(self.grid, "report") and self._progress | progress != self._progress:
            self._progress |= progress
            self.grid.report(self._progress)

    def wait_for(self, nodes: int) -> None:
        """Blocks until `nodes` nodes are connected, and raises `UsageError` after the timeout."""
        since, timeout, has_warned = time.monotonic(), self.rules.timeout, False
        while (connected := len(list(self.grid.get_node_ids()))) < nodes:
            if time.monotonic() > since + timeout:
                raise UsageError(
                    f"{connected} of {nodes} sites are connected after {timeout:g} s: start "
                    "the others, or change sites or timeout in run.toml"
                )
            if not has_warned and time.monotonic() > since + _LONGEST_PAUSE:
                print(f"{connected} of {nodes} sites are connected. The run waits.", flush=True)
                has_warned = True
            self.report(waits_for=f"{nodes} sites to be online", since=since, until=since + timeout)
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        self.report(waits_for=None)

    def wait_for_quorum(self) -> None:
        """Waits until the quorum of the sites is connected, and up to 30 s more for the others."""
        self.wait_for(max(math.ceil(self.rules.quorum * self.rules.sites - 1e-9), 1))
        until = time.monotonic() + _LONGEST_PAUSE
        while len(list(self.grid.get_node_ids())) < self.rules.sites and time.monotonic() < until:
            time.sleep(_SECONDS_BETWEEN_LOOKS)

    def insist(self, title: str, attempt: Callable[[], bool], needs: Callable[[], Needs]) -> None:
        """Calls `attempt` until it succeeds, and waits in between for the sites that it needs.

        It gives up when the timeout has passed, or too many sites have refused or keep failing. It
        then raises only if every site failed, so the caller must look at what it got.

        Args:
            title: What to call the exchange in the line that tells of the wait.
            attempt: Makes one attempt, and returns whether that succeeded.
            needs: Returns what the next attempt needs.
        """
        self._strikes, first_failed_at = Counter(), 0.0
        for tries in itertools.count():
            failure = None
            try:
                if attempt():
                    return
            except EverySiteFailed as error:
                failure = error
            first_failed_at = first_failed_at or time.monotonic()
            pause = min(2.0 ** min(tries, 9) / 4, _LONGEST_PAUSE)
            if not (
                self.rules.retry and self._wait_for_sites(title, needs(), first_failed_at, pause)
            ):
                break
        if failure:
            is_final = self.struck_out(self._names.values())
            raise SitesKeepFailing(str(failure)) if is_final else failure

    def struck_out(self, sites: Iterable[str]) -> list[str]:
        """Returns those of the sites that refused the last exchange, or failed too often in it."""
        return [site for site in sites if self._strikes[name_key(site)] >= _MAX_STRIKES]

    def absent(self, sites: Iterable[str]) -> list[str]:
        """Returns those of the sites that are not online."""
        online = set(map(name_key, self.online().values()))
        return [site for site in sites if name_key(site) not in online]

    def greet(self, is_founding: bool = False) -> None:
        """Asks the nodes that are new, or were turned away before, for their names and versions.

        A node with a wrong or duplicate name, or another version of fedssl, is turned away. That
        raises `UsageError` if no accepted site is online, or if `is_founding`, which means that the
        run is choosing the sites to begin with.
        """
        new = [node for node in self.grid.get_node_ids() if node not in self._names]
        asked = dict.fromkeys(new, Payload({}))
        for node, hello in self._send(HELLO, asked, enough=0 if self._names else len(new)):
            name = hello.facts["name"]
            if not (objection := self._objection_to(node, name, hello.facts["version"])):
                self._names[node] = name
                self._turned_away.pop(node, None)
            elif self._turned_away.get(node) != (line := printable(f"{name} {objection}")):
                self._turned_away[node] = line
                print(f"Site {line}.", flush=True)
        self._failing |= self._turned_away.keys()
        if self._turned_away and (is_founding or not self.online()):
            raise UsageError(f"site {next(iter(self._turned_away.values()))}")

    def greet_founders(self) -> None:
        """Greets the sites that a run begins with, and again if one was cut off meanwhile."""
        for tries_left in reversed(range(_MAX_STRIKES if self.rules.retry else 1)):
            try:
                self.greet(is_founding=True)
            except EverySiteFailed:
                if not tries_left:
                    raise
            if len(self.online()) >= self.rules.sites:
                return
            self.wait_for(self.rules.sites)

    def online(self) -> dict[int, str]:
        """Returns the name of each node that is greeted and still connected, oldest first."""
        connected = set(self.grid.get_node_ids())
        return {node: name for node, name in self._names.items() if node in connected}

    def ask(
        self,
        kind: str,
        payloads: Mapping[str, Payload],
        enough: int | None = None,
        replies: Spool | None = None,
    ) -> Spool:
        """Sends each site its payload once, and returns the replies of those that gave one.

        Args:
            kind: The type of the message, from `records.py`.
            payloads: The content for each site, by name. Sites that are offline are left out.
            enough: With this many replies, the wait may end at the deadline. By default all are
                needed.
            replies: Earlier replies, to which the new ones are added.
        """
        nodes = {name_key(name): node for node, name in reversed(self.online().items())}
        sites = {nodes[name_key(site)]: site for site in payloads if name_key(site) in nodes}
        asked = {node: payloads[site] for node, site in sites.items()}
        replies = Spool() if replies is None else replies
        for node, reply in self._send(kind, asked, len(asked) if enough is None else enough):
            replies[sites[node]] = reply
        return replies

    def _wait_for_sites(self, title: str, needs: Needs, since: float, pause: float) -> bool:
        """Waits at least `pause` seconds, and until enough sites are online for another attempt.

        Returns False if that is hopeless, or has not happened one timeout after the time `since`.
        """
        self._given_up = set(self.absent(self._given_up))
        hopeless = self._given_up | set(self.struck_out(needs.sites))
        hoped_for = [site for site in needs.sites if site not in hopeless]
        until, earliest = since + self.rules.timeout, time.monotonic() + pause
        if len(hoped_for) < needs.enough or earliest > until:
            return False
        absent = self.absent(hoped_for)
        whom = listed(absent) if absent else "the sites"
        print(
            printable(f"{title} fell short. It waits for {whom}, and is tried again."), flush=True
        )
        greeted, greeted_at = set[int](), 0.0
        while (now := time.monotonic()) < until:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
            nodes = set(self.grid.get_node_ids())
            # A node that failed to say who it is gets another chance now and then.
            is_greeting_due = nodes - greeted or now > greeted_at + _LONGEST_PAUSE
            if nodes - self._names.keys() and is_greeting_due:
                greeted, greeted_at = nodes, now
                with suppress(EverySiteFailed):
                    self.greet()
            absent = self.absent(hoped_for)
            if len(hoped_for) - len(absent) >= needs.enough and time.monotonic() >= earliest:
                return True
            whom = f"{listed(absent)} to come back" if absent else "its next try"
            self.report(waits_for=whom, since=since, until=until)
        self._given_up |= set(absent)
        return False

    def _objection_to(self, node: int, name: str, version: str) -> str | None:
        """Returns why a node that gives this name and version cannot take part, or None."""
        admitted = self.grid.names().get(node) if hasattr(self.grid, "names") else name
        if admitted != name:
            return f"has the key of {admitted}: correct name in its site.toml"
        if name_key(name) in map(name_key, self.online().values()):
            return "and another share a name: set name in the settings of one"
        if version != __version__:
            return f"has fedssl {version}, and the server {__version__}: install the same on both"
        return None

    def _send(
        self, kind: str, payloads: Mapping[int, Payload], enough: int
    ) -> Iterator[tuple[int, Payload]]:
        """Sends each node its payload, and yields the node and its reply as each arrives.

        It ends when all have replied or failed, at the timeout, or at the deadline once `enough`
        have replied. It raises `EverySiteFailed` if no connected node is working any more.
        """
        timeout, at_once = self.rules.timeout, self.rules.at_once
        unasked, replied = list(payloads), set()
        waiting: dict[str, int] = {}  # the node of each message that has no reply yet, by its id
        fault = f"none replied within the timeout of {timeout:g} s"
        started = last_asked = time.monotonic()
        while unasked or waiting:
            while unasked and len(waiting) < (at_once or len(payloads)):
                node = unasked.pop(0)
                envelope = Envelope(payloads[node].pack(), node, kind, ttl=timeout)
                waiting |= dict.fromkeys(self.grid.push_messages([envelope]), node)
                last_asked = time.monotonic()
            for envelope in self._pull(list(waiting)):
                node = waiting.pop(envelope.metadata.reply_to_message_id)
                if isinstance(reply := _reply_in(envelope), Payload):
                    replied.add(node)
                    yield node, reply
                else:
                    self._strikes[name_key(name := self._name_of(node))] += reply.strikes
                    fault = printable(f"{name} {reply.cause}")
                    print(f"Site {fault}", flush=True)
            if unasked and len(waiting) < at_once:
                continue
            patience = (self.rules.deadline if len(replied) >= enough else 0) or timeout
            if time.monotonic() - last_asked > patience:
                break
            if waiting:
                whom = f"the reply of {listed([*map(self._name_of, waiting.values())])} to {kind}"
                self.report(waits_for=whom, since=started, until=last_asked + patience)
                time.sleep(min(0.02 + (time.monotonic() - started) / 50, 2))
        self.report(waits_for=None)
        self._failing = (self._failing | payloads.keys()) - replied - set(unasked)
        if payloads and (online := set(self.grid.get_node_ids())) and online <= self._failing:
            raise EverySiteFailed(f"every site failed: {fault}")

    def _name_of(self, node: int) -> str:
        return self._names.get(node, str(node))

    def _pull(self, ids: list[str]) -> Iterable[Envelope]:
        """Yields the replies that have arrived to the messages with these ids, a few at a time."""
        for start in range(0, len(ids), _PULLED_AT_ONCE):
            yield from self.grid.pull_messages(ids[start : start + _PULLED_AT_ONCE])


def _reply_in(envelope: Envelope) -> Payload | _Fault:
    """Returns the payload of a site's reply, or the fault that it tells of."""
    if not envelope.has_content():
        return _FAULTS.get(envelope.error.code, _Fault(f"gave {envelope.error.reason}", 1))
    reply = Payload.unpack(envelope.content)
    if "refused" in reply.facts:
        return _Fault(f"refused, as {reply.facts['refused']}", _MAX_STRIKES)
    return reply
