"""The server's port and a site's client, on loopback, with a site that echoes."""

import socket
import ssl
import threading
import time
from base64 import b64encode
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
import torch
import uvicorn
from flwr.supercore.constant import FLEET_HTTP_PUBLIC_KEY_HEADER
from flwr.supercore.task_identity import TaskIdentity

import fedssl
from fedssl.flower import client
from fedssl.flower.hub import Hub, for_sites_only
from fedssl.flower.kit import Kit
from fedssl.flower.link import Link, Rules
from fedssl.flower.terms import Terms
from fedssl.flower.wire import Payload

pytestmark = pytest.mark.slow


@pytest.fixture
def served(monkeypatch):
    for name in ("_task_id", "_run_id", "_node_id"):
        monkeypatch.setattr(TaskIdentity, name, None)
    listener = socket.create_server(("127.0.0.1", 0))
    kit = Kit(Path("server"), Path("sites"), "127.0.0.1", listener.getsockname()[1])
    kit.write_server({}, Terms({}, {}, [], ""), {})
    for name in ("a", "b"):
        kit.write_site(name, {"source": "."})
    (hub := Hub(kit.server / "sites")).keep_house()
    tls = {"ssl_certfile": "server/server.pem", "ssl_keyfile": "server/server.key"}
    server = uvicorn.Server(
        uvicorn.Config(for_sites_only(hub), lifespan="off", log_config=None, **tls)
    )
    (thread := threading.Thread(target=server.run, args=[[listener]])).start()
    stop, sites = threading.Event(), []

    def answering(site):
        while not stop.wait(0.02):
            site._answer_one(site.address)

    def join(name):
        site = client.SiteClient(kit.site(name).absolute())
        site.address = site._connect()
        sites.append(threading.Thread(target=answering, args=[site]))
        sites[-1].start()
        return site

    yield SimpleNamespace(hub=hub, kit=kit, join=join, stop=stop)
    stop.set()
    for site in sites:
        site.join()
    server.should_exit = server.force_exit = True
    thread.join()


def linked(served, **rules):
    (link := Link(served.hub, Rules(**rules))).begin()
    link.greet(is_founding=True)
    return link


def test_nothing_but_a_sites_own_calls_succeeds(served):
    site = served.join("a")
    key = {FLEET_HTTP_PUBLIC_KEY_HEADER: b64encode(site.signer.public).decode()}
    trusted = ssl.create_default_context(cafile="sites/a/server.pem")
    trusted.verify_flags |= ssl.VERIFY_X509_STRICT
    paths = [*served.hub.app.openapi()["paths"], "/docs", "/openapi.json"]
    assert {"/v1/control/start-run", "/v1/fleet/register-node", "/v1/fleet/get-fab"} <= set(paths)
    with httpx.Client(base_url=f"https://{site.policy.server}", verify=trusted) as stranger:
        for headers in ({}, key | {"content-type": "application/protobuf"}):
            found = {path: stranger.post(path, headers=headers).status_code for path in paths}
            assert set(found.values()) == {401, 404}
            assert sum(status == 401 for status in found.values()) == 8
        assert {stranger.get(path).status_code for path in paths} == {404}
    other = served.join("b")
    with pytest.raises(httpx.HTTPStatusError, match="401"):
        other._answer_one(site.address)


def test_a_key_gives_a_site_its_name_and_deleting_it_shuts_the_site_out(served):
    settings = Path("sites/b/site.toml")
    settings.write_text(settings.read_text().replace('"b"', '"a"'))
    served.join("b")
    with pytest.raises(fedssl.UsageError, match="site a has the key of b"):
        linked(served)
    Path("server/sites/a.pub").unlink()
    served.hub.keep_house()
    with pytest.raises(httpx.HTTPStatusError, match="401"):
        served.join("a")


@pytest.mark.parametrize("hours", [-2, 2])
def test_a_sites_clock_need_not_be_right(served, hours):
    site = client.SiteClient(served.kit.site("a"))
    site.signer.offset = timedelta(hours=hours)
    with pytest.raises(httpx.HTTPStatusError, match="401"):
        site._connect()
    assert site._connect().node_id in served.hub.names()


def test_the_deadline_bounds_an_upload_that_has_begun(served, monkeypatch):
    _, slow = served.join("a"), served.join("b")
    link, uploading = linked(served, deadline=0.5), threading.Event()

    def stalling(request, push=slow.fleet.PushObject):
        uploading.set()
        served.stop.wait()
        return push(request)

    slow.fleet.PushObject = stalling
    monkeypatch.setattr(client.Node, "answer", lambda node, kind, content: content)
    sent = Payload({}, {"w": torch.arange(2_000_000)})
    replies = link.ask("train", {"a": sent, "b": sent}, enough=1)
    assert uploading.wait(60)
    assert list(replies) == ["a"]
    assert torch.equal(replies["a"].weights["w"], sent.weights["w"])


def test_a_site_that_starts_again_is_not_waited_for_and_nothing_is_left_behind(served, monkeypatch):
    site = served.join("a")
    served.join("b")
    link = linked(served, timeout=60)

    def crashing(reply, address):
        site._leave()
        time.sleep(0.01)
        site.address = site._connect()

    site._push = crashing
    assert list(link.ask("query.hello", {"a": Payload({}), "b": Payload({})})) == ["b"]
    assert (len(served.hub.state.object_store), served.hub._sent) == (0, {})
