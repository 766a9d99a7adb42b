"""The folders with which a server and its sites start: keys, settings and a few short scripts."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from fedssl.errors import UsageError
from fedssl.flower.keys import server_keys, site_keys

FIRST_SITE_PORT = 9094

_OPENING = """\
#!/bin/sh
# {purpose}
set -e
here=$(cd "$(dirname "$0")" && pwd)
export FLWR_HOME="$here/.flwr" FLWR_TELEMETRY_ENABLED=0 FLWR_DISABLE_UPDATE_CHECK=1
export FLWR_SUPEREXEC_TASK_POLL_INTERVAL="${{FLWR_SUPEREXEC_TASK_POLL_INTERVAL:-0.2}}"
"""
_START_SERVER = """\
exec flower-superlink --host {listen} --port {port} --database "$here/flower.db" \\
  --ssl-certfile "$here/server.pem" --ssl-ca-certfile "$here/server.pem" \\
  --ssl-keyfile "$here/server.key" --enable-supernode-auth \\
  --disable-runtime-dependency-installation "$@"
"""
# Flower wants the whole path of the certificate, which is known only where the script runs.
_CONNECT = """\
mkdir -p "$FLWR_HOME"
printf '[superlink.sites]\\naddress = "127.0.0.1:{port}"\\nroot-certificates = "%s"\\n' \\
  "$(printf %s "$here/server.pem" | sed 's/["\\\\]/\\\\&/g')" > "$FLWR_HOME/config.toml"
"""
_REGISTER = """\
[ $# -gt 0 ] || set -- "$here"/sites/*.pub
for key; do flwr supernode register "$key" sites; done
"""
_RUN = 'exec flwr run "$here/app" sites --stream --run-config "$here/run.toml"\n'
_START_SITE = """\
exec flower-supernode --superlink {host}:{port} --port {own_port} \\
  --root-certificates "$here/server.pem" --auth-supernode-private-key "$here/site.key" \\
  --node-config "$here/site.toml" "$@"
"""
_APP = """\
[project]
name = "fedssl-sites"
version = "1.0.0"
description = "Trains one encoder across the sites."
license = "MIT"
dependencies = []

[tool.flwr.app]
publisher = "fedssl"

[tool.flwr.app.components]
serverapp = "fedssl_server:app"
clientapp = "fedssl_site:app"

[tool.flwr.app.config]
"""

Settings = Mapping[str, str | float | bool]


@dataclass(frozen=True)
class Kit:
    """`server/` stays with the server, and each folder in `sites/` goes to its site."""

    folder: Path
    host: str
    port: int

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9.-]{0,252}", self.host):
            raise UsageError(f"--host {self.host!r} is no host: give a name or an IPv4 address")

    @property
    def server(self) -> Path:
        return self.folder / "server"

    def site(self, name: str) -> Path:
        safe = re.sub(r"^\.|[/\\\0%]", lambda found: f"%{ord(found[0]):02X}", name)
        return self.folder / "sites" / safe

    def write_server(self, run: Settings, modules: Mapping[str, bytes]) -> None:
        """`run` is the run config, and `modules` the user's own, which Flower sends to sites."""
        key, certificate = server_keys(self.host)
        listen = "127.0.0.1" if self.host in ("127.0.0.1", "localhost") else "0.0.0.0"
        start = _START_SERVER.format(listen=listen, port=self.port)
        connect = _CONNECT.format(port=self.port)
        _write(self.server / "server.key", key, mode=0o600)
        _write(self.server / "server.pem", certificate)
        _write(self.server / "run.toml", _toml(run))
        _script(self.server / "start.sh", "Starts the server, and keeps running.", start)
        _script(self.server / "register.sh", "Admits these keys, or all.", connect + _REGISTER)
        _script(self.server / "run.sh", "Trains, with the settings in run.toml.", connect + _RUN)
        app = {
            **modules,
            "pyproject.toml": _APP.encode() + _toml({**run, "flags": ""}),
            "fedssl_server.py": naming_app("fedssl.flower.server").encode(),
            "fedssl_site.py": naming_app("fedssl.flower.relay").encode(),
        }
        for name, content in app.items():
            _write(self.server / "app" / name, content)

    def write_site(self, name: str, settings: Settings, own_port: int = FIRST_SITE_PORT) -> None:
        """`settings` is its node config, and `own_port` one that it opens to itself."""
        folder, (private, public) = self.site(name), site_keys()
        start = _START_SITE.format(host=self.host, port=self.port, own_port=own_port)
        _write(folder / "site.key", private, mode=0o600)
        _write(folder / "server.pem", (self.server / "server.pem").read_bytes())
        _write(folder / "site.toml", _toml({"name": name, **settings}))
        _script(folder / "start.sh", "Starts the site, with the settings in site.toml.", start)
        _write(self.server / "sites" / f"{folder.name}.pub", public)


def naming_app(module: str) -> str:
    """Flower reads the text for the name, and does not count an import alone."""
    return f'from {module} import app\n\n__all__ = ["app"]\n'


def _toml(settings: Settings) -> bytes:
    lines = (
        f"{key} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in settings.items()
    )
    return "".join(lines).encode()


def _script(path: Path, purpose: str, lines: str) -> None:
    _write(path, (_OPENING.format(purpose=purpose) + lines).encode(), mode=0o755)


def _write(path: Path, content: bytes, mode: int = 0o644) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch(mode, exist_ok=False)
    path.write_bytes(content)
