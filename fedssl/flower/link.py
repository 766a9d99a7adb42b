"""The sites by name, over Flower's grid, whose node ids change when a node starts again."""

import time
from collections.abc import Mapping

from flwr.app import Message as Envelope
from flwr.common.constant import ErrorCode
from flwr.serverapp import Grid

from fedssl.data.sources.listing import name_key
from fedssl.errors import UsageError
from fedssl.flower.wire import HELLO, Payload
from fedssl.text import printable
from fedssl.version import __version__

_FAULTS_OF_THE_APP = (ErrorCode.LOAD_CLIENT_APP_EXCEPTION, ErrorCode.CLIENT_APP_RAISED_EXCEPTION)


class Link:
    """Asks sites, and waits at most `timeout` seconds for their replies."""

    def __init__(self, grid: Grid, timeout: float) -> None:
        self.grid, self.timeout = grid, timeout
        self._names: dict[int, str] = {}
        self._failing: set[int] = set()

    def wait_for(self, nodes: int) -> None:
        deadline = time.monotonic() + self.timeout
        while (found := len(list(self.grid.get_node_ids()))) < nodes:
            if time.monotonic() > deadline:
                raise UsageError(
                    f"{found} of {nodes} sites are connected after {self.timeout:g} s: start "
                    "their SuperNodes, or change sites or timeout in the run config"
                )
            time.sleep(1)

    def greet(self, with_classes: bool = False) -> list[Payload]:
        """Learn the names of the nodes that are new. Returns their replies."""
        new = [node for node in self.grid.get_node_ids() if node not in self._names]
        replies = self._send(HELLO, dict.fromkeys(new, Payload({"with_classes": with_classes})))
        for node, reply in replies.items():
            name, version = reply.facts["name"], reply.facts["version"]
            if version != __version__:
                raise UsageError(
                    f"site {name} has fedssl {version}, and the server {__version__}: "
                    "install the same on both"
                )
            self._names[node] = name
        return list(replies.values())

    def ask(self, kind: str, payloads: Mapping[str, Payload]) -> dict[str, Payload]:
        """The replies of the sites that gave one. Of two nodes with one name, the newer counts."""
        online = set(self.grid.get_node_ids())
        nodes = {name_key(name): node for node, name in self._names.items() if node in online}
        sites = {nodes[name_key(site)]: site for site in payloads if name_key(site) in nodes}
        replies = self._send(kind, {node: payloads[site] for node, site in sites.items()})
        return {sites[node]: reply for node, reply in replies.items()}

    def _send(self, kind: str, payloads: Mapping[int, Payload]) -> dict[int, Payload]:
        if not payloads:
            return {}
        envelopes = [
            Envelope(p.pack(), node, kind, ttl=self.timeout) for node, p in payloads.items()
        ]
        replies, fault = {}, f"none replied within the timeout of {self.timeout:g} s"
        for reply in self.grid.send_and_receive(envelopes, timeout=self.timeout):
            node = reply.metadata.src_node_id
            if reply.has_content():
                replies[node] = Payload.unpack(reply.content)
            elif reply.error.code in _FAULTS_OF_THE_APP:
                fault = printable(f"{self._names.get(node, node)} gave {reply.error.reason}")
                print(f"Site {fault}", flush=True)
        self._failing = (self._failing | payloads.keys()) - replies.keys()
        if (online := set(self.grid.get_node_ids())) and online <= self._failing:
            raise UsageError(f"every site failed: {fault}")
        return replies
