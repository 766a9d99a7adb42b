"""The sites by name, over a grid of Flower's nodes."""

import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from flwr.app import Message as Envelope
from flwr.common.constant import SUPERLINK_NODE_ID, ErrorCode
from flwr.supercore.task_identity import TaskIdentity

from fedssl.data.sources.listing import name_key
from fedssl.errors import UsageError
from fedssl.flower.records import HELLO
from fedssl.flower.spool import Spool
from fedssl.flower.wire import Payload
from fedssl.options.limits import Count, NonNegative, Positive, Range, Share, check_fields
from fedssl.runtime.text import printable
from fedssl.version import __version__

MAJORITY = 0.51
_CAUSES = {
    ErrorCode.INVALID_FAB: (
        "refused the app: its --trusted-entities accepts only signed apps, and no local one"
    ),
    ErrorCode.CLIENT_APP_CRASHED: "crashed, or ran out of memory: see the site's own log",
    ErrorCode.NODE_UNAVAILABLE: "went offline",
    ErrorCode.MESSAGE_UNAVAILABLE: "did not get its message in time",
    ErrorCode.REPLY_MESSAGE_UNAVAILABLE: "sent a reply that got lost",
}
_PULLED_AT_ONCE = 2  # and so held in memory


@dataclass(frozen=True, kw_only=True)
class Rules:
    """`run.toml`. docs/sites.md says what each setting means."""

    flags: str = ""
    sites: Count[int] = 3
    timeout: Positive[float] = 3600
    quorum: Share[float] = MAJORITY
    deadline: NonNegative[float] = 0
    join: bool = True
    at_once: NonNegative[int] = 0

    def __post_init__(self) -> None:
        check_fields(self)
        Range(at_most=self.timeout).check("deadline", self.deadline)


class Link:
    """Asks sites, and waits for their replies as the rules say.

    Args:
        grid: A `Hub`, which knows each node's name by its key, or Flower's own grid.
    """

    def __init__(self, grid: Any, rules: Rules) -> None:
        self.grid, self.rules = grid, rules
        self._names: dict[int, str] = {}
        self._failing: set[int] = set()
        self._turned_away: dict[int, str] = {}

    def begin(self) -> None:
        """At a hub, this ends any run before. Flower's own grid comes with its run."""
        if hasattr(self.grid, "begin"):
            TaskIdentity.run_id, TaskIdentity.node_id = self.grid.begin(), SUPERLINK_NODE_ID
            TaskIdentity.task_id = 0

    def wait_for(self, nodes: int) -> None:
        deadline = time.monotonic() + self.rules.timeout
        while (found := len(list(self.grid.get_node_ids()))) < nodes:
            if time.monotonic() > deadline:
                raise UsageError(
                    f"{found} of {nodes} sites are connected after {self.rules.timeout:g} s: start "
                    "the others, or change sites or timeout in run.toml"
                )
            time.sleep(0.2)

    def greet(self, is_founding: bool = False) -> None:
        """Learn the names of the nodes that are new, or that were turned away the last time.

        One that does not fit stops a run that is founding, or has no other.
        """
        new = [node for node in self.grid.get_node_ids() if node not in self._names]
        asked = dict.fromkeys(new, Payload({}))
        for node, hello in self._send(HELLO, asked, enough=0 if self._names else len(new)):
            name = hello.facts["name"]
            if not (fault := self._against(node, name, hello.facts["version"])):
                self._names[node] = name
                self._turned_away.pop(node, None)
            elif self._turned_away.get(node) != (line := printable(f"{name} {fault}")):
                self._turned_away[node] = line
                print(f"Site {line}.", flush=True)
        self._failing |= self._turned_away.keys()
        if self._turned_away and (is_founding or not self.online()):
            raise UsageError(f"site {next(iter(self._turned_away.values()))}")

    def online(self) -> dict[int, str]:
        """The nodes that have been greeted and are still there, oldest first."""
        there = set(self.grid.get_node_ids())
        return {node: name for node, name in self._names.items() if node in there}

    def ask(self, kind: str, payloads: Mapping[str, Payload], enough: int | None = None) -> Spool:
        """The replies of the sites that gave one."""
        nodes = {name_key(name): node for node, name in reversed(self.online().items())}
        sites = {nodes[name_key(site)]: site for site in payloads if name_key(site) in nodes}
        asked, replies = {node: payloads[site] for node, site in sites.items()}, Spool()
        for node, reply in self._send(kind, asked, len(asked) if enough is None else enough):
            replies[sites[node]] = reply
        return replies

    def _against(self, node: int, name: str, version: str) -> str | None:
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
        timeout, at_once = self.rules.timeout, self.rules.at_once
        unasked, waiting, replied = list(payloads), dict[str, int](), set()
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
                if isinstance(reply := _opened(envelope), Payload):
                    replied.add(node)
                    yield node, reply
                else:
                    fault = printable(f"{self._names.get(node, node)} {reply}")
                    print(f"Site {fault}", flush=True)
            if unasked and len(waiting) < at_once:
                continue
            patience = (self.rules.deadline if len(replied) >= enough else 0) or timeout
            if time.monotonic() - last_asked > patience:
                break
            time.sleep(bool(waiting) * min(0.03 + (time.monotonic() - started) / 50, 2))
        self._failing = (self._failing | payloads.keys()) - replied - set(unasked)
        if payloads and (online := set(self.grid.get_node_ids())) and online <= self._failing:
            raise UsageError(f"every site failed: {fault}")

    def _pull(self, ids: list[str]) -> Iterable[Envelope]:
        for start in range(0, len(ids), _PULLED_AT_ONCE):
            yield from self.grid.pull_messages(ids[start : start + _PULLED_AT_ONCE])


def _opened(envelope: Envelope) -> Payload | str:
    """Its content, or why it has none."""
    if not envelope.has_content():
        return _CAUSES.get(envelope.error.code, f"gave {envelope.error.reason}")
    reply = Payload.unpack(envelope.content)
    return f"refused, as {reply.facts['refused']}" if "refused" in reply.facts else reply
