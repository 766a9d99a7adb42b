"""Serves Flower's SuperLink, the one program that sites can reach, behind `front.py`.

`flower-superlink` itself would offer its Control API, which starts and stops runs, on the sites'
port. So its app is served here, where it holds the messages in memory and runs no code.
"""

import logging
import socket
import threading
import time
from pathlib import Path
from typing import Any

import uvicorn
from starlette.middleware import Middleware
from starlette.types import ASGIApp

from fedssl.errors import UsageError
from fedssl.flower import internals
from fedssl.flower.front import for_sites_only, without_pauses
from fedssl.flower.grid_socket import offer
from fedssl.flower.run_grid import RunGrid
from fedssl.runtime.text import printable


def superlink_for(keys: Path) -> tuple[ASGIApp, RunGrid]:
    """Returns the app that the sites with these keys may call, and the grid that reaches them."""
    app = internals.create_app()
    app.state.enable_supernode_auth = True
    grid = RunGrid(app.state.linkstate_factory.state(), keys)
    grid.keep_house()
    app.user_middleware.append(Middleware(without_pauses, grid=grid))  # the last is the innermost
    return for_sites_only(app, grid), grid


def listen(host: str, port: int) -> None:
    """Serves the sites until a signal, with the keys and certificates in the working folder."""
    app, grid = superlink_for(Path("sites"))
    logging.getLogger("flwr").setLevel(logging.CRITICAL)  # the run says what became of each message
    tls: dict[str, Any] = {"ssl_certfile": "server.pem", "ssl_keyfile": "server.key"}
    quiet: dict[str, Any] = {"lifespan": "off", "ws": "none", "log_level": "warning"}
    config = uvicorn.Config(app, host, port, timeout_graceful_shutdown=6, **tls | quiet)
    try:
        listener = socket.create_server((host, port))
    except OSError as error:
        raise UsageError(f"cannot listen on port {port} ({error.strerror}): free it") from error

    def keep_house() -> None:
        while True:
            time.sleep(1)
            grid.keep_house()

    threading.Thread(target=keep_house, daemon=True).start()
    offer(grid, Path())
    names = printable(", ".join(grid.admitted.values())) or "that register.sh admits"
    print(f"Listening on port {port} for the sites {names}.", flush=True)
    uvicorn.Server(config).run([listener])
