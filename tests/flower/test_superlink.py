"""Flower's SuperLink and SuperNode on loopback, with sites that echo."""

import ast
import asyncio
import re
import shutil
import socket
import ssl
import subprocess
import sys
import threading
import time
from base64 import b64encode
from contextlib import ExitStack, suppress
from datetime import timedelta
from pathlib import Path

import httpx
import psutil
import pytest
import torch
import uvicorn
from cryptography.hazmat.primitives.serialization import load_ssh_private_key
from flwr.proto import fleet_pb2 as fleet
from flwr.proto.node_pb2 import Node as Address
from flwr.supernode.fleet_http_client import FleetHttpClient
from helpers import ROOT
from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse

import fedssl
from fedssl.flower import executor, internals
from fedssl.flower.grid_socket import RemoteGrid, offer
from fedssl.flower.kit import Kit, make_site_key
from fedssl.flower.link import Link, Rules
from fedssl.flower.local import free_port
from fedssl.flower.status import status_lines
from fedssl.flower.superlink import superlink_for
from fedssl.flower.supernode import Signer
from fedssl.flower.terms import Terms
from fedssl.flower.wire import Payload

pytestmark = pytest.mark.slow
LARGE = Payload({}, {"w": torch.arange(400_000)})


class Served:
    """A SuperLink in a thread, behind a stand-in for a proxy, with the sites a and b admitted."""

    def __init__(self, stack):
        self.stack, listener = stack, socket.create_server(("127.0.0.1", 0))
        self.kit = Kit(Path("server"), Path("sites"), "127.0.0.1", listener.getsockname()[1])
        self.kit.write_server({}, Terms({}, {}, [], ""), {})
        for name in ("a", "b"):
            self.kit.write_site(name, {"source": "."})
            self.kit.admit(make_site_key(self.kit.site(name))[0])
        self.app, self.grid = superlink_for(self.kit.server / "sites")
        self.body_limit, self.supernodes = 2**20, {}
        tls = {"ssl_certfile": "server/server.pem", "ssl_keyfile": "server/server.key"}
        config = uvicorn.Config(
            self.proxy, lifespan="off", log_config=None, interface="asgi3", ws="none", **tls
        )
        server = uvicorn.Server(config)
        (thread := threading.Thread(target=server.run, args=[[listener]])).start()
        stack.callback(thread.join)
        stack.callback(vars(server).update, should_exit=True, force_exit=True)

    async def proxy(self, scope, receive, send):
        is_large = int(Headers(scope=scope).get("content-length", 0)) > self.body_limit
        await (PlainTextResponse("", 413) if is_large else self.app)(scope, receive, send)

    def join(self, name):
        """Starts a site's SuperNode, with its executor in a thread."""
        site, before = executor.Executor(self.kit.site(name).absolute()), self.children()
        threading.Thread(target=site._run_supernode, daemon=True).start()
        wait_until(lambda: self.children() - before)
        (self.supernodes[name],) = self.children() - before
        self.stack.callback(kill, self.supernodes[name])
        wait_until(lambda: name in self.grid.names().values())
        return site

    def children(self):
        return set(psutil.Process().children())

    def client(self, name):
        """Returns what makes a site's calls one by one, and its signer."""
        key = load_ssh_private_key((self.kit.site(name) / "site.key").read_bytes(), None)
        address, trusted = f"127.0.0.1:{self.kit.port}", Path("sites/a/server.pem").read_bytes()
        signer = Signer(name, address, key, key.public_key())
        return FleetHttpClient.from_server_address(address, False, trusted, [signer]), signer

    def linked(self, **rules):
        (link := Link(self.grid, Rules(**rules))).begin()
        link.greet(is_founding=True)
        return link


def kill(process):
    with suppress(psutil.NoSuchProcess):
        process.kill()


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def activate(client, signer):
    asked = fleet.ActivateNodeRequest(public_key=signer.public, heartbeat_interval=30)
    return client.ActivateNode(asked).node_id


@pytest.fixture
def served(monkeypatch, forks):
    def echoing(node, kind, content, answer=executor.Node.answer):
        return Payload.unpack(content).pack() if kind == "train" else answer(node, kind, content)

    monkeypatch.setattr(executor.Node, "answer", echoing)
    monkeypatch.setenv("FLWR_TELEMETRY_ENABLED", "0")
    for name in ("_task_id", "_run_id", "_node_id"):
        monkeypatch.setattr(internals.TaskIdentity, name, None)
    with ExitStack() as stack:
        yield Served(stack)


def test_nothing_but_a_sites_own_calls_succeeds(served):
    client, signer = served.client("a")
    node, public = activate(client, signer), b64encode(signer.public).decode()
    key = {internals.FLEET_HTTP_PUBLIC_KEY_HEADER: public, "content-type": "application/protobuf"}
    trusted = ssl.create_default_context(cafile="sites/a/server.pem")
    trusted.verify_flags |= ssl.VERIFY_X509_STRICT
    paths = [*internals.create_app().openapi()["paths"], "/docs", "/openapi.json"]
    assert {"/v1/control/start-run", "/v1/fleet/register-node"} <= set(paths)
    with httpx.Client(base_url=f"https://{signer.server}", verify=trusted) as stranger:
        for headers in ({}, key):
            found = {path: stranger.post(path, headers=headers).status_code for path in paths}
            assert set(found.values()) == {401, 404}
            assert sum(status == 401 for status in found.values()) == 10
        assert {stranger.get(path).status_code for path in paths} == {404}
    with pytest.raises(httpx.HTTPStatusError, match="401"):
        served.client("b")[0].PullMessages(fleet.PullMessagesRequest(node=Address(node_id=node)))
    assert served.grid.names() == {node: "a"}


def test_a_call_outside_flowers_check_of_signatures_reaches_nothing(served):
    async def send(event):
        events.append(event)

    client, signer = served.client("a")
    node, events = activate(client, signer), []
    key = internals.FLEET_HTTP_PUBLIC_KEY_HEADER.lower().encode(), b64encode(signer.public)
    scope = {"type": "http", "method": "POST", "headers": [key, (b"content-length", b"0")]}
    asyncio.run(served.app(scope | {"path": "activate-node"}, None, send))
    assert (events[0]["status"], served.grid.names()) == (404, {node: "a"})


def test_a_supernode_that_dies_in_the_middle_of_a_message_does_not_end_its_site(
    served, monkeypatch
):
    Path("dying").write_text(
        "#!/bin/sh\nsleep 1; dd bs=64k count=1 >/dev/null; printf '\\0\\0\\1\\0cut' >&0\n"
    )
    Path("dying").chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(Path("dying").resolve()))
    executor.Executor(served.kit.site("a").absolute())._run_supernode()


def test_a_key_gives_a_site_its_name_and_deleting_it_shuts_the_site_out(served, capsys):
    settings = Path("sites/b/site.toml")
    settings.write_text(settings.read_text().replace('"b"', '"a"'))
    served.join("b")
    with pytest.raises(fedssl.UsageError, match="site a has the key of b"):
        served.linked()
    Path("server/sites/a.pub").unlink()
    served.grid.keep_house()
    with pytest.raises(httpx.ConnectError):
        activate(*served.client("a"))
    assert "has not admitted this key" in capsys.readouterr().out


@pytest.mark.parametrize("hours", [-2, 2])
def test_a_sites_clock_need_not_be_right(served, hours):
    client, signer = served.client("a")
    signer.offset = timedelta(hours=hours)
    assert activate(client, signer) in served.grid.names()


def test_the_deadline_bounds_an_upload_that_has_begun(served):
    async def stalling(scope, receive, send, app=served.app):
        is_of_b = Headers(scope=scope)[internals.FLEET_HTTP_PUBLIC_KEY_HEADER] == key
        if is_of_b and scope["path"].endswith("push-object"):
            uploading.set()
            return await PlainTextResponse("", 503)(scope, receive, send)  # Flower tries again
        return await app(scope, receive, send)

    key, uploading = b64encode(served.client("b")[1].public).decode(), threading.Event()
    served.join("a"), served.join("b")
    link = served.linked(deadline=0.5)
    served.app = stalling
    replies = link.ask("train", {"a": LARGE, "b": LARGE}, enough=1)
    assert uploading.wait(60)
    assert list(replies) == ["a"]
    assert torch.equal(replies["a"].weights["w"], LARGE.weights["w"])


def test_a_site_that_starts_again_is_back_at_once_and_nothing_is_left_behind(served, capsys):
    def crashing(run, kind, content):
        kill(served.supernodes["a"])
        served.join("a")

    served.join("b")
    site = served.join("a")
    link = served.linked(timeout=50)  # Flower alone would keep the site out for a minute
    site.answer, both = crashing, dict.fromkeys("ab", Payload({}))
    assert list(link.ask("query.hello", both)) == ["b"]
    assert "Site a lost its message, or started again" in capsys.readouterr().out
    assert set(link.ask("query.hello", both)) == {"a", "b"}
    assert (len(served.grid.state.object_store), served.grid._sent) == (0, {})


def test_no_failure_of_a_reply_ends_a_site_and_the_server_says_why(served, capsys):
    served.join("a"), served.join("b")
    link, both = served.linked(), dict.fromkeys("ab", Payload({}))
    (log := Path.home() / ".cache/fedssl/sent/a.jsonl").unlink()
    log.symlink_to("/dev/full")
    assert list(link.ask("query.hello", both)) == ["b"]
    assert "Site a gave OSError: see the site's own log" in capsys.readouterr().out
    served.body_limit = 100_000
    assert list(link.ask("train", both | {"a": LARGE})) == ["b"]
    assert "let the proxy in between take requests of 1 MiB" in capsys.readouterr().out
    log.unlink()
    served.body_limit = 2**20  # the default of nginx
    assert set(link.ask("train", both | {"a": LARGE})) == {"a", "b"}
    assert set(link.ask("query.hello", both)) == {"a", "b"}


@pytest.mark.long
@pytest.mark.skipif(
    not (shutil.which("nginx") and shutil.which("tinyproxy")), reason="it takes nginx and tinyproxy"
)
def test_a_site_works_through_its_https_proxy_and_the_guides_nginx(served, monkeypatch):
    here, outer, forward = Path.cwd(), free_port(), free_port()
    block = re.search(
        "```nginx\n(.*?)```", (ROOT / "docs/guides/networks.md").read_text("utf-8"), re.DOTALL
    )[1]
    block = block.replace("443", f"127.0.0.1:{outer}").replace("8000", str(served.kit.port))
    Path("nginx.conf").write_text(
        f"daemon off; master_process off; pid {here}/nginx.pid; events {{}}\n"
        f"http {{ access_log {here}/access.log; {block.replace('/opt/fedssl', str(here))} }}"
    )
    Path("proxy.conf").write_text(f'Port {forward}\nListen 127.0.0.1\nLogFile "{here}/proxy.log"\n')
    for command in (f"nginx -e stderr -c {here}/nginx.conf", "tinyproxy -d -c proxy.conf"):
        served.stack.callback(kill, psutil.Popen(command.split()))
    settings = Path("sites/a/site.toml")
    settings.write_text(settings.read_text().replace(str(served.kit.port), str(outer)))
    for name in ("no_proxy", "NO_PROXY", "https_proxy"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HTTPS_PROXY", f"http://127.0.0.1:{forward}")
    served.join("a")
    reply = served.linked().ask("train", {"a": LARGE})["a"]
    assert torch.equal(reply.weights["w"], LARGE.weights["w"])
    assert f"CONNECT 127.0.0.1:{outer}" in Path("proxy.log").read_text()
    assert "/v1/fleet/push-object" in Path("access.log").read_text()


def test_the_status_names_whom_the_run_waits_for_and_only_one_run_has_the_server(served):
    def looking(run, kind, content):
        wait_until(lambda: served.grid.status().get("waits_for"))
        lines.extend(status_lines(RemoteGrid(Path("server")).status()))
        return content

    offer(served.grid, Path("server"))
    assert Path("server/hub.socket").stat().st_mode & 0o077 == 0
    assert list(status_lines(served.grid.status()))[-1] == "No run is under way."
    site, lines = served.join("a"), []
    (link := Link(RemoteGrid(Path("server")), Rules())).begin()
    link.greet()
    link.report(round=3, rounds=30, seconds_left=4000)
    site.answer = looking
    link.ask("train", {"a": Payload({})})
    assert lines[:3] == [
        *("Online: a.", "Offline: b."),
        "The run is at round 3 of 30, with about 1:06:40 left.",
    ]
    assert "for the reply of a to train, and gives up in " in lines[3]
    RemoteGrid(Path("server")).begin()
    with pytest.raises(fedssl.UsageError, match="another run has taken the server"):
        link.ask("train", {"a": Payload({})})


def test_a_supernode_loads_no_torch():
    code = (
        "import sys, fedssl.flower.supernode, fedssl.flower.status; print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True, cwd=ROOT) == "False\n"


def test_one_file_lists_all_of_flowers_private_names():
    sources = {path: path.read_text("utf-8") for path in ROOT.glob("fedssl/**/*.py")}
    del sources[ROOT / "fedssl/flower/internals.py"]
    used = set()
    for text in (text for text in sources.values() if "flwr" in text or "internals" in text):
        for node in ast.walk(ast.parse(text)):
            modules = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            modules += [node.module] if isinstance(node, ast.ImportFrom) else []
            of_flower = {module for module in modules if module.startswith("flwr")}
            assert of_flower <= {"flwr.app", "flwr.clientapp", "flwr.serverapp"}
            if isinstance(node, ast.ImportFrom) and node.module == internals.__name__:
                used |= {alias.name for alias in node.names}
            elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == "internals":
                used.add(node.attr)
    listed = {name for names in internals.NAMES.values() for name in names}
    assert used - vars(internals).keys() == listed
    for name in listed:
        getattr(internals, name)  # which imports it from Flower
