"""Two ASGI layers around the SuperLink's Fleet API, which is the HTTP API that sites call.

The SuperLink is Flower's server program. The outer layer rejects callers whose public key is not
admitted. The inner one removes two delays that Flower imposes on admitted sites.
"""

import asyncio
from base64 import b64decode
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from fedssl.flower.internals import FLEET_HTTP_PUBLIC_KEY_HEADER, HEARTBEAT_DEFAULT_INTERVAL
from fedssl.flower.kit import NOT_ADMITTED
from fedssl.flower.run_grid import RunGrid

_FLEET = "/v1/fleet/"
_CALLS = {
    *("activate-node", "deactivate-node", "send-node-heartbeat", "get-run", "get-fab"),
    *("pull-messages", "push-messages", "pull-object", "push-object", "confirm-message-received"),
}
_PATHS = {_FLEET + call for call in _CALLS}
_MAX_CALL_BYTES = 2**25  # Flower cuts tensors into pieces of at most 5 MiB
_HOLD_SECONDS = 5


def for_sites_only(superlink: ASGIApp, grid: RunGrid) -> ASGIApp:
    """Returns an app that passes on only the Fleet API's calls, and only from admitted keys.

    It turns a stranger away before it reads the body. Flower then checks the key's signature.
    """

    async def admit(scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        length, app = headers.get("content-length", ""), superlink
        if scope.get("method") != "POST" or scope["path"] not in _PATHS:
            app = PlainTextResponse("Not Found", 404)
        elif _key_in(headers) not in grid.admitted:
            app = PlainTextResponse(NOT_ADMITTED, 401)
        elif (
            not length.isdigit() or int(length) > _MAX_CALL_BYTES or "transfer-encoding" in headers
        ):
            app = PlainTextResponse("too large", 413)
        await app(scope, receive, send)

    return admit


def without_pauses(app: ASGIApp, grid: RunGrid) -> ASGIApp:
    """Returns an app that removes two of Flower's delays. It must run after the signature check.

    A site that restarts can connect at once, where Flower would take a minute to drop its old
    connection. And a request for a message is held open for a few seconds until there is one (long
    polling), as an empty answer makes a SuperNode pause for 3 s.
    """

    async def waiting_room(scope: Scope, receive: Receive, send: Send) -> None:
        node = grid.state.get_node_id_by_public_key(_key_in(Headers(scope=scope)))
        if scope["path"] == f"{_FLEET}activate-node":
            grid.state.deactivate_node(node)
        elif scope["path"] == f"{_FLEET}pull-messages":
            grid.state.acknowledge_node_heartbeat(node, HEARTBEAT_DEFAULT_INTERVAL)
            poll = asyncio.wrap_future(grid.asks_for_more(node))
            await asyncio.wait([poll], timeout=_HOLD_SECONDS)
            if poll.done() and not poll.result():  # the site has given up on this connection
                stale = PlainTextResponse("{}", 503, media_type="application/json")
                return await stale(scope, receive, send)
        return await app(scope, receive, send)

    return waiting_room


def _key_in(headers: Headers) -> bytes:
    """Returns the public key that a call claims to come from; empty if it names none."""
    with suppress(ValueError):
        return b64decode(headers.get(FLEET_HTTP_PUBLIC_KEY_HEADER, ""))
    return b""
