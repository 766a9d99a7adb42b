"""The sites by name, over Flower's grid, whose node ids change when a node starts again."""

import time
from collections.abc import Iterator, Mapping

from flwr.app import Message as Envelope
from flwr.common.constant import ErrorCode
from flwr.serverapp import Grid

from fedssl.data.sources.listing import name_key
from fedssl.errors import UsageError
from fedssl.flower.records import HELLO
from fedssl.flower.spool import Spool
from fedssl.flower.wire import Payload
from fedssl.runtime.text import printable
from fedssl.version import __version__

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


class Link:
    """Asks sites, and waits at most `timeout` seconds for their replies.

    Args:
        deadline: The seconds after which it stops waiting if enough sites have replied.
        at_once: The most sites that work on a message at a time; 0 for all.
    """

    def __init__(
        self, grid: Grid, timeout: float, deadline: float | None = None, at_once: int = 0
    ) -> None:
        self.grid, self.timeout, self.deadline = grid, timeout, deadline or timeout
        self.at_once = at_once
        self._names: dict[int, str] = {}
        self._failing: set[int] = set()
        self._mismatched: dict[int, str] = {}

    def wait_for(self, nodes: int) -> None:
        deadline = time.monotonic() + self.timeout
        while (found := len(list(self.grid.get_node_ids()))) < nodes:
            if time.monotonic() > deadline:
                raise UsageError(
                    f"{found} of {nodes} sites are connected after {self.timeout:g} s: start "
                    "their SuperNodes, or change sites or timeout in the run config"
                )
            time.sleep(1)

    def greet(self, with_classes: bool = False, is_founding: bool = False) -> list[Payload]:
        """Learn the names of the nodes that are new. Returns their replies.

        A node of another version is left out. It stops a run that is founding, or has no other.
        """
        greeted = self._names.keys() | self._mismatched.keys()
        new = [node for node in self.grid.get_node_ids() if node not in greeted]
        asked = dict.fromkeys(new, Payload({"with_classes": with_classes}))
        hellos = []
        for node, reply in self._send(HELLO, asked, enough=0 if self._names else len(new)):
            hello = Payload.unpack(reply.content)
            name, version = hello.facts["name"], hello.facts["version"]
            if version == __version__:
                self._names[node] = name
                hellos.append(hello)
            else:
                self._mismatched[node] = printable(
                    f"{name} has fedssl {version}, and the server {__version__}: "
                    "install the same on both"
                )
                print(f"Site {self._mismatched[node]}.", flush=True)
        self._failing |= self._mismatched.keys()
        if self._mismatched and (is_founding or not self.online()):
            raise UsageError(f"site {next(iter(self._mismatched.values()))}")
        return hellos

    def online(self) -> dict[int, str]:
        """The nodes that have been greeted and are still there, oldest first."""
        there = set(self.grid.get_node_ids())
        return {node: name for node, name in self._names.items() if node in there}

    def ask(self, kind: str, payloads: Mapping[str, Payload], enough: int | None = None) -> Spool:
        """The replies of the sites that gave one. Of two nodes with one name, the newer counts."""
        nodes = {name_key(name): node for node, name in self.online().items()}
        sites = {nodes[name_key(site)]: site for site in payloads if name_key(site) in nodes}
        asked, replies = {node: payloads[site] for node, site in sites.items()}, Spool()
        for node, reply in self._send(kind, asked, len(asked) if enough is None else enough):
            replies.put(sites[node], reply.content)
        return replies

    def _send(
        self, kind: str, payloads: Mapping[int, Payload], enough: int
    ) -> Iterator[tuple[int, Envelope]]:
        unasked, waiting, replied = list(payloads), dict[str, int](), set()
        fault = f"none replied within the timeout of {self.timeout:g} s"
        started = last_asked = time.monotonic()
        while unasked or waiting:
            while unasked and len(waiting) < (self.at_once or len(payloads)):
                node = unasked.pop(0)
                envelope = Envelope(payloads[node].pack(), node, kind, ttl=self.timeout)
                waiting |= dict.fromkeys(self.grid.push_messages([envelope]), node)
                last_asked = time.monotonic()
            for reply in self._pull(list(waiting)):
                node = waiting.pop(reply.metadata.reply_to_message_id)
                if reply.has_content():
                    replied.add(node)
                    yield node, reply
                else:
                    cause = _CAUSES.get(reply.error.code, f"gave {reply.error.reason}")
                    fault = printable(f"{self._names.get(node, node)} {cause}")
                    print(f"Site {fault}", flush=True)
            if unasked and len(waiting) < self.at_once:
                continue
            waited = time.monotonic() - last_asked
            if waited > (self.deadline if len(replied) >= enough else self.timeout):
                break
            time.sleep(bool(waiting) * min(0.05 + (time.monotonic() - started) / 50, 2))
        self._failing = (self._failing | payloads.keys()) - replied - set(unasked)
        if payloads and (online := set(self.grid.get_node_ids())) and online <= self._failing:
            raise UsageError(f"every site failed: {fault}")

    def _pull(self, ids: list[str]) -> Iterator[Envelope]:
        for start in range(0, len(ids), _PULLED_AT_ONCE):
            yield from self.grid.pull_messages(ids[start : start + _PULLED_AT_ONCE])
