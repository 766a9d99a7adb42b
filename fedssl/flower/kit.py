"""Writes a kit: the folders from which a deployment's server and sites start.

Each has its settings, its keys or certificates, a short script for each action, and units for
systemd.
"""

import json
import os
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from fedssl.errors import UsageError
from fedssl.flower.keys import authority_keys, fingerprint, public_half, server_keys, site_key
from fedssl.flower.terms import Terms

SITE_KEY, NOT_ADMITTED = "site.key", "this key is not admitted"
# The actions of the commands `fedssl server` and `fedssl site`. The kit has a script for each.
ACTIONS = {
    "server": {
        "start": "Listens for the sites, and keeps running.",
        "run": "Trains with the settings in run.toml, or goes on with the run that has begun.",
        "status": "Shows who is online, how far the run is, and whom it waits for.",
        "register": "Admits the site of each NAME.pub, or writes a folder for a new site NAME.",
        "renew": "Makes a new certificate, which the sites accept as it is.",
    },
    "site": {
        "key": "Makes this site's key if it has none, and writes the public half for the server.",
        "start": "Answers the server, as far as site.toml allows, and keeps running.",
        "review": "Shows what the run asks of this site, and what site.toml refuses.",
    },
}
_SCRIPT = """\
#!/bin/sh
# {purpose}
cd "$(dirname "$0")" && exec fedssl {role} {action} "$@"
"""
_UNIT = """\
# For this folder as /opt/fedssl/{role}, owned by the user fedssl, beside /opt/fedssl/venv.
[Unit]
Description={purpose}
Wants=network-online.target
After=network-online.target{after}
StartLimitIntervalSec=0

[Service]
User=fedssl
ExecStart=/opt/fedssl/{role}/{action}.sh
{restart}
Environment=PATH=/opt/fedssl/venv/bin:/usr/bin:/bin HOME=/opt/fedssl/{role}
UMask=0077
NoNewPrivileges=yes
PrivateTmp=yes
ProtectSystem=strict
ReadWritePaths=/opt/fedssl/{role}

[Install]
WantedBy=multi-user.target
"""
_ALWAYS = "Restart=always\nRestartSec=2"
# Status 1 is a run that diverged or met a bug, and 3 one whose sites refuse or keep failing.
_UNTIL_DONE = "Restart=on-failure\nRestartSec=10\nRestartPreventExitStatus=1 3"
_POLICY = """
# What this site allows. ./review.sh holds a run against it.
masking = true
fewest_sites = 3
fewest_for_moments = 10
queries = ["training", "statistics", "classifier"]
approved = []
approve_runs = false
# Who one patient is here, whatever a run says: a column's name, "folder" or "none".
# group = "patient"
"""

Settings = Mapping[str, Any]


@dataclass(frozen=True)
class Kit:
    """The folders of one deployment.

    Attributes:
        server: The folder that stays with the server.
        sites: The folder that holds one folder for each site, to be handed to it.
        host: The name or address at which the sites reach the server.
        port: The port on which the server listens.
    """

    server: Path
    sites: Path
    host: str
    port: int

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9.-]{0,252}", self.host):
            raise UsageError(f"--host {self.host!r} is no host: give a name or an IPv4 address")

    @property
    def interface(self) -> str:
        """The address to listen on: 127.0.0.1 if `host` is local, and otherwise 0.0.0.0."""
        return "127.0.0.1" if self.host in ("127.0.0.1", "localhost") else "0.0.0.0"

    def site(self, name: str) -> Path:
        """Returns the folder of the site of this name."""
        return self.sites / _as_file_name(name)

    def admitted(self) -> dict[str, Path]:
        """Returns the file with each admitted site's public key, by the site's name."""
        return {unquote(key.stem): key for key in sorted(self.server.glob("sites/*.pub"))}

    def admit(self, file: Path) -> str:
        """Lets the site NAME connect, by copying its public key NAME.pub to the server's folder.

        Returns the key's fingerprint.
        """
        try:
            key_fingerprint = fingerprint(public := file.read_bytes().strip())
        except (OSError, ValueError) as error:
            raise UsageError(
                f"{file} is no public key of a site ({error}): give the file that key.sh writes"
            ) from error
        for name, other in self.admitted().items():
            if other.read_bytes().split()[:2] == public.split()[:2]:
                raise UsageError(
                    f"{file} is the key of {name} already: have each site make its own"
                )
        _write(self.server / "sites" / file.name, public)
        return key_fingerprint

    def write_server(self, run: Settings, terms: Terms, files: Mapping[str, bytes]) -> None:
        """Writes the server's folder, with a new certificate authority.

        Args:
            run: The entries of `run.toml`.
            terms: What the run will ask of the sites.
            files: Further files by name: the run's config, and the user's own modules.
        """
        key, certificate = authority_keys()
        kit_files = {"authority.key": key, "authority.pem": certificate, "run.toml": _toml(run)}
        kit_files["server.toml"] = _toml({"host": self.host, "port": self.port})
        _write_folder(self.server, "server", {**files, **kit_files})
        _write(self.server / "terms.json", terms.as_file())
        self.renew()

    def renew(self) -> None:
        """Writes a new key and certificate for the server, signed by the same authority."""
        key, certificate = server_keys(self.host, (self.server / "authority.key").read_bytes())
        _write(self.server / "server.key", key)
        _write(
            self.server / "server.pem", certificate + (self.server / "authority.pem").read_bytes()
        )

    def write_site(self, name: str, settings: Settings, policy: Settings | None = None) -> None:
        """Writes a site's folder, which holds no secret.

        Args:
            name: The site's name.
            settings: Entries for its `site.toml`, beside its name and the server's address.
            policy: The entries that say what a run may ask of it. The default is the strict
                `_POLICY`, which requires secure aggregation.
        """
        text = _toml({"name": name, "server": f"{self.host}:{self.port}", **settings})
        files = {
            "site.toml": text + (_POLICY.encode() if policy is None else _toml(policy)),
            "server.pem": (self.server / "authority.pem").read_bytes(),
            "terms.json": (self.server / "terms.json").read_bytes(),
        }
        _write_folder(self.site(name), "site", files)


def make_site_key(folder: Path) -> tuple[Path, str]:
    """Makes a site's private key unless it has one, and writes the public key to NAME.pub.

    Returns the path of that file, and the key's fingerprint.
    """
    if not (name := read_settings(folder / "site.toml").get("name")):
        raise UsageError("site.toml has no name: give the one that the server knows the site by")
    if not (private := folder / SITE_KEY).exists():
        _write(private, site_key())
    try:
        public = public_half(private.read_bytes())
    except (ValueError, TypeError) as error:
        raise UsageError(f"{private} is damaged ({error}): delete it to make a new key") from error
    _write(file := folder / f"{_as_file_name(str(name))}.pub", public + b"\n")
    return file, fingerprint(public)


def read_settings(path: Path) -> dict[str, Any]:
    """Returns the entries of one of the kit's TOML files."""
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UsageError(
            f"cannot read {path} ({error}): mend it, or run this in its folder of the kit"
        ) from error


def _as_file_name(name: str) -> str:
    """Returns the name with percent escapes for all that could make it a path or a hidden file."""
    return re.sub(r"^\.|[/\\\0%]", lambda match: f"%{ord(match[0]):02X}", name)


def _toml(settings: Settings) -> bytes:
    """Returns flat settings as TOML, whose strings, numbers and lists are written as in JSON."""
    lines = (f"{key} = {json.dumps(v, ensure_ascii=False)}\n" for key, v in settings.items())
    return "".join(lines).encode()


def _write_folder(folder: Path, role: str, files: Mapping[str, bytes]) -> None:
    """Writes the files, and the scripts and systemd units of the role "server" or "site"."""
    for name, content in files.items():
        _write(folder / name, content)
    for action, purpose in ACTIONS[role].items():
        words = {"role": role, "action": action, "purpose": purpose}
        _write(folder / f"{action}.sh", _SCRIPT.format(**words).encode(), 0o700)
        if action == "start":
            unit = _UNIT.format(**words, after="", restart=_ALWAYS)
            _write(folder / f"fedssl-{role}.service", unit.encode())
        elif action == "run":
            unit = _UNIT.format(**words, after=" fedssl-server.service", restart=_UNTIL_DONE)
            _write(folder / "fedssl-run.service", unit.encode())


def _write(path: Path, content: bytes, mode: int = 0o600) -> None:
    """Writes a file, and any folders above it, so that only their owner can read them."""
    for folder in reversed([each for each in path.parents if not each.exists()]):
        folder.mkdir(0o700)
    with open(path, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        file.write(content)
