"""Flower's grid within this process, with sites that can fail."""

import itertools
from pathlib import Path

from flwr.app import Error, Message
from flwr.common.constant import ErrorCode
from helpers import TINY_FLAGS

from fedssl.cli import main
from fedssl.flower.link import Link, Rules
from fedssl.flower.node import Node, failure_of
from fedssl.flower.records import from_bytes, to_bytes
from fedssl.flower.server import serve
from fedssl.flower.wire import Payload

FLAGS = [
    *TINY_FLAGS,
    "--data.image_size=16",
    "--rounds=3",
    "--server=FedAvg",
    "--encoder=tiny_cnn",
    "--classifier.enabled=false",
    "--secure_aggregation=false",
    "--data.classes=[class0, class1, class2]",
]


class Grid:
    """A node works when its reply is pulled, and stays loaded as a site's program does.

    `is_lost` is asked after a node has worked, and `is_late` before.
    """

    def __init__(self, *names):
        self.nodes = {10 - k: _settings(name) for k, name in enumerate(names)}
        self.messages, self.replies, self.workers = [], [], {}
        self.is_lost = self.is_late = lambda envelope: False
        self._ids = itertools.count(100)

    def start(self, name):
        """A new node, in place of any of that name."""
        settings = _settings(name)
        self.nodes = {k: s for k, s in self.nodes.items() if s != settings}
        self.nodes[next(self._ids)] = settings
        self.workers.pop(settings["source"], None)

    def sent(self, kind):
        return _of_kind(self.messages, kind)

    def received(self, kind):
        return _of_kind(self.replies, kind)

    def site_of(self, envelope):
        return self.nodes[envelope.metadata.dst_node_id]["source"].removeprefix("sites/")

    def get_node_ids(self):
        return list(self.nodes)

    def push_messages(self, envelopes):
        for envelope in envelopes:
            envelope.content = from_bytes(to_bytes(envelope.content))
            vars(envelope.metadata)["_message_id"] = str(len(self.messages))
            self.messages.append(envelope)
        return [envelope.metadata.message_id for envelope in envelopes]

    def pull_messages(self, ids):
        envelopes = [self.messages[int(id)] for id in ids]
        return [self._reply_to(envelope) for envelope in envelopes if not self.is_late(envelope)]

    def _reply_to(self, envelope):
        settings = self.nodes[envelope.metadata.dst_node_id]
        try:
            if settings["source"] not in self.workers:
                self.workers[settings["source"]] = Node(settings)
            node, kind = self.workers[settings["source"]], envelope.metadata.message_type
            reply = Message(node.answer(kind, envelope.content), reply_to=envelope)
        except Exception as error:
            reply = Message(failure_of(error), reply_to=envelope)
        if self.is_lost(envelope):
            return Message(Error(ErrorCode.NODE_UNAVAILABLE, ""), reply_to=envelope)
        self.replies.append(reply)
        return reply


def _settings(name):
    return {"source": f"sites/{name}", "masking": False}


def _of_kind(envelopes, kind):
    whole = [e for e in envelopes if e.metadata.message_type == kind and e.has_content()]
    return [Payload.unpack(envelope.content) for envelope in whole]


def facts(envelope):
    return Payload.unpack(envelope.content).facts


def deploy(grid, *flags, out="deployed", **rules):
    place = [] if any(flag.startswith("--resume") for flag in flags) else [*FLAGS, f"--out={out}"]
    grid.workers.clear()  # each of Flower's runs has its own
    usual = {"sites": len(grid.nodes), "timeout": 60, "quorum": 0, "retry": False}
    link = Link(grid, Rules(**usual | rules))
    assert serve([*place, *flags], link) == 0
    return Path(out)


def simulate(*flags, out="simulated"):
    flags = [*FLAGS, "--data.source=sites", "--partition=Natural", f"--out={out}", *flags]
    assert main(["train", *flags]) == 0
    return Path(out)
