"""A site's half: its own images, and the client of a `Federation` that holds them."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from flwr.app import Context
from flwr.app import Message as Envelope
from flwr.clientapp import ClientApp

from fedssl.data import Assignment, ImageData, ImageSet, Partition
from fedssl.data.sources import Source, open_source
from fedssl.errors import UsageError
from fedssl.federation import Federation, Message, Weights
from fedssl.federation.client_states import ClientStates
from fedssl.federation.weights import copy_into
from fedssl.flower.wire import Payload, VisitRequest
from fedssl.models import Encoder
from fedssl.models.freezing import frozen_tensors
from fedssl.models.sealed import load_sealed, save_sealed
from fedssl.options.layers import Layer
from fedssl.ranks import Ranks
from fedssl.run.building import make_parts
from fedssl.run.config import Config
from fedssl.schedules import Progress
from fedssl.seeding import seeded
from fedssl.text import printable
from fedssl.version import __version__

# The keys of --node-config that stand for flags, which only the site may choose.
_FLAGS = {
    "source": "data.source",
    "root": "data.root",
    "proxy": "data.proxy",
    "encoding": "data.encoding",
    "accelerator": "accelerator",
}


class Node:
    """Flower starts a process for each message, so all that lasts is on the disk."""

    def __init__(self, settings: dict[str, str]) -> None:
        if "source" not in settings or settings.keys() - {*_FLAGS, "name"}:
            raise UsageError(
                f"--node-config has {', '.join(settings) or 'nothing'}: give source, and "
                f"optionally name, {', '.join(list(_FLAGS)[1:])}"
            )
        self.own = {flag: settings[key] for key, flag in _FLAGS.items() if key in settings}
        self.name = settings.get("name") or Path(settings["source"]).expanduser().absolute().name
        self.root = Path(Config([self.own])["data.root"]).expanduser()

    def hello(self, payload: Payload) -> Payload:
        classes = self._source().classes if payload.facts["with_classes"] else []
        return Payload({"name": self.name, "version": __version__, "classes": classes})

    def count(self, payload: Payload) -> Payload:
        data = self._data(self._config(payload.facts["flags"]))
        for note in data.notes:
            print(printable(note))
        return Payload(
            {"images": len(data.train), "checksum": data.fingerprint(), "range": data.range}
        )

    def visit(self, payload: Payload) -> Payload:
        request = VisitRequest(**payload.facts)
        federation = self._federation(request, payload.frozen)
        task = federation.algorithm.task_named(request.task)
        assert task is not None
        update, work = federation.sites.visit(
            federation.clients[request.client],
            Message(payload.weights, payload.extras).to(federation.device),
            task,
            Progress(request.done, request.rounds),
        )
        if federation.states:
            federation.states.flush()
        logged = {name: float(value) for name, value in work.logged.items()}
        facts = {"weight": float(update.weight), "images": work.images, "logged": logged}
        return Payload(facts, update.delta, update.extras)

    def _federation(self, request: VisitRequest, frozen: Weights) -> Federation:
        config = self._config(request.flags)
        data = self._data(config)
        if data.fingerprint() != request.checksum:
            raise UsageError(
                f"the images in {config['data.source']} are not the ones that this run began "
                "with: restore them, or start a new run"
            )
        with seeded(config["seed"], "constructors"):
            parts = make_parts(config) | {"partition": _OnlyHere(request.client, request.clients)}
            folder = self.root / "sites" / f"{request.run:x}-{request.client:d}"
            federation: Federation = config.make(
                "federation", data=data, client_folder=folder, **parts
            )
        # The weights may come from a pretrained encoder that only the server has.
        for encoder in (m for m in federation.modules() if isinstance(m, Encoder)):
            for name, values in request.scaling.items():
                encoder.get_buffer(name).copy_(torch.tensor(values).view(-1, 1, 1))
        if own := frozen_tensors(federation.method):
            copy_into(own, _kept(folder / "frozen.safetensors", frozen))
        device = torch.empty(0, device=config.make("hardware").device_type).device
        federation.to(device).prepare(Ranks(device=device), request.rounds)
        federation.open_sites()
        if federation.states:
            _go_back(federation.states, request)
        return federation

    def _config(self, flags: Layer) -> Config:
        return Config([flags, self.own])

    def _source(self, legacy: bool = False) -> Source:
        name, encoding = self.own["data.source"], self.own.get("data.encoding")
        return open_source(name, self.root, download=False, encoding=encoding, legacy=legacy)

    def _data(self, config: Config) -> ImageData:
        """Split as a simulation splits a site of this name."""
        source = self._source(config["data.legacy"])
        splits = {k: replace(s, sites=np.zeros(len(s), int)) for k, s in source.splits.items()}
        return config.make("data", source=replace(source, splits=splits, sites=[self.name]))


class _OnlyHere(Partition):
    """This site's client holds every image here, and the other clients none."""

    def __init__(self, client: int, clients: int) -> None:
        super().__init__(clients=clients)
        self.client = client

    def __call__(self, images: ImageSet, seed: int = 0) -> Assignment:
        return Assignment(
            [np.arange(len(images) * (c == self.client)) for c in range(self.clients)]
        )


def _kept(path: Path, tensors: Weights) -> Weights:
    """These tensors, which are stored for later messages; or else those that were stored."""
    if not tensors:
        return load_sealed(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    save_sealed(tensors, path)
    return tensors


def _go_back(states: ClientStates, request: VisitRequest) -> None:
    """To the state that the server knows of. A reply that it never got leaves no trace."""
    states.keep_only({(request.client, r) for r in (request.state, request.checkpointed) if r})
    states.load_state_dict({"rounds": {request.client: request.state} if request.state else {}})


def _handler(answer: Callable[[Node, Payload], Payload]) -> Callable[[Envelope, Context], Envelope]:
    def handle(envelope: Envelope, context: Context) -> Envelope:
        try:
            node = Node({key: str(value) for key, value in context.node_config.items()})
            reply = answer(node, Payload.unpack(envelope.content))
        # Flower logs the cause here, and sends on only the last message, which names no file.
        except Exception as error:
            raise RuntimeError(f"{type(error).__name__}: see the site's own log") from error
        return Envelope(reply.pack(), reply_to=envelope)

    return handle


app = ClientApp()
app.query("hello")(_handler(Node.hello))
app.query("count")(_handler(Node.count))
app.train()(_handler(Node.visit))
