"""A site's half: its own images, and the client of a `Federation` that holds them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from urllib.parse import quote

import numpy as np
import torch
from flwr.app import RecordDict

from fedssl.classifier.site_half import LabelUse, SiteHalf
from fedssl.classifier.sums import QUESTIONS
from fedssl.data import Assignment, ImageData
from fedssl.data.sources import Source, open_source
from fedssl.errors import UsageError
from fedssl.evaluation.features import Features
from fedssl.exchange.simulator import reply_to
from fedssl.federation import Federation, Message, Weights, nest, unnest
from fedssl.flower import records
from fedssl.flower.masking import Masker
from fedssl.flower.sent_log import log_sent
from fedssl.flower.site_app import site_app
from fedssl.flower.wire import Payload, VisitRequest
from fedssl.models import Encoder
from fedssl.models.freezing import frozen_tensors
from fedssl.models.sealed import load_sealed, save_sealed
from fedssl.options.layers import Layer
from fedssl.run.building import make_parts
from fedssl.run.config import Config
from fedssl.runtime.ranks import Ranks
from fedssl.runtime.schedules import Progress
from fedssl.runtime.seeding import seeded
from fedssl.runtime.text import printable
from fedssl.site.client_states import ClientStates
from fedssl.site.weights import copy_into, weights_of
from fedssl.version import __version__

# The keys of --node-config that stand for flags, which only the site may choose.
_FLAGS = {
    "source": "data.source",
    "root": "data.root",
    "proxy": "data.proxy",
    "encoding": "data.encoding",
    "accelerator": "accelerator",
}

# Whether the site's labels join the classifier's sums, and whether it has a row in sites.csv.
_CHOICES = ("labels", "own_row")


class Node:
    """It may be made anew for each message, so all that must last is on the disk."""

    def __init__(self, settings: dict[str, str]) -> None:
        if "source" not in settings or settings.keys() - {*_FLAGS, *_CHOICES, "name"}:
            raise UsageError(
                f"--node-config has {', '.join(settings) or 'nothing'}: give source, and "
                f"optionally name, {', '.join([*_FLAGS, *_CHOICES][1:])}"
            )
        self.own = {flag: settings[key] for key, flag in _FLAGS.items() if key in settings}
        self.name = settings.get("name") or Path(settings["source"]).expanduser().absolute().name
        self.root = Path(Config([self.own])["data.root"]).expanduser()
        self.choices = {key: _as_bool(key, settings[key]) for key in _CHOICES if key in settings}
        self._built: tuple[object, Federation] | None = None

    def answer(self, kind: str, content: RecordDict) -> RecordDict:
        """Every reply is made here: masked if the server sent the means, and logged."""
        message = Payload.unpack(content)
        facts, file = message.facts, quote(self.name, safe="", errors="surrogateescape")
        round, sealed = facts.pop("round", None), facts.pop("sealed", None)
        masker = Masker(self.root / "masks" / f"{file}-{facts.get('run', 0):x}.secrets")
        answers = {
            records.HELLO: lambda: self.hello(message),
            records.COUNT: lambda: self.count(message),
            records.VISIT: lambda: self.visit(message),
            records.SUMS: lambda: self.question(message),
            records.ROW: lambda: self.question(message),
            records.KEYS: lambda: Payload({"masking": masker.advertise()}),
            records.SHARE: lambda: Payload(
                {"masking": masker.share(facts["me"], facts["keys"], facts["threshold"])}
            ),
            records.UNMASK: lambda: Payload({"masking": masker.reveal(facts["survivors"])}),
        }
        reply = answers[kind]()
        if sealed is not None:
            sets = reply.weights, reply.extras
            reply = Payload({}, *({name: t.cpu() for name, t in each.items()} for each in sets))
            masker.mask(reply.tensors(), sealed)
        log_sent(self.root / "sent" / f"{file}.jsonl", kind, round, reply)
        return reply.pack()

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
        if federation.states:
            _go_back(federation.states, request)
        query = federation.query_named(request.task)
        if query is None:
            raise UsageError(f"this site's code has no query {printable(request.task)}: update it")
        weights = payload.weights
        if request.is_held or not query.is_update:
            weights = _held(self._folder(request), request.done, weights)
        update, log = federation.simulator.visit(
            federation.clients[0],
            Message(weights, payload.extras).to(federation.device),
            query,
            federation.protection.steps(query),
            Progress(request.done, request.rounds),
        )
        if federation.states:
            federation.states.flush()
        logged = {name: float(value) for name, value in log.metrics.items()}
        facts = {"weight": float(update.weight), "images": log.images, "logged": logged}
        return Payload(facts, update.delta, update.extras)

    def question(self, payload: Payload) -> Payload:
        request = VisitRequest(**payload.facts)
        run, name = self._federation(request, payload.frozen), request.task
        self_training = self._config(request.flags)["classifier.self_training"]
        use = LabelUse(self_training=self_training, is_allowed=self.choices.get("labels", True))
        path, message = (
            self._folder(request) / "features.safetensors",
            Message(payload.weights, payload.extras),
        )
        if name == QUESTIONS[0] and run.method.adapter.trains:
            copy_into(weights_of(run.method.encoder), payload.weights)
            path.unlink(missing_ok=True)
        with _kept_in(path, Features(run.method.encoder, run.data)) as features:
            half = SiteHalf(run, features, use)
            if name in QUESTIONS:
                question = half.sums(name)
            elif self.choices.get("own_row", not run.secure_threshold):
                question = half.row(name, Progress(request.done, request.rounds))
            else:
                return Payload({})
            update, _ = reply_to(question, run.clients, message, run.protection.steps(question))
        return Payload({}, extras=update.extras)

    def _folder(self, request: VisitRequest) -> Path:
        return self.root / "sites" / f"{request.run:x}-{request.client:d}"

    def _federation(self, request: VisitRequest, frozen: Weights) -> Federation:
        """The one of the last message, if that will do."""
        key = replace(request, done=0, task="", state=None, checkpointed=None, is_held=False)
        if frozen or not self._built or self._built[0] != key:
            self._built = None  # so that two are never in memory
            self._built = key, self._build(request, frozen)
        return self._built[1]

    def _build(self, request: VisitRequest, frozen: Weights) -> Federation:
        config = self._config(request.flags)
        data = self._data(config)
        if data.fingerprint() != request.checksum:
            raise UsageError(
                f"the images in {config['data.source']} are not the ones that this run began "
                "with: restore them, or start a new run"
            )
        with seeded(config["seed"], "constructors"):
            everything, others = [np.arange(len(data.train))], request.clients - 1
            own_part = Assignment(
                everything, is_natural=True, first=request.client, elsewhere=others
            )
            parts = make_parts(config) | {"partition": own_part}
            folder = self._folder(request)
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
        return federation

    def _config(self, flags: Layer) -> Config:
        return Config([flags, self.own])

    def _source(self) -> Source:
        name, encoding = self.own["data.source"], self.own.get("data.encoding")
        return open_source(name, self.root, download=False, encoding=encoding)

    def _data(self, config: Config) -> ImageData:
        """Split as a simulation splits a site of this name."""
        source = self._source()
        splits = {k: replace(s, sites=np.zeros(len(s), int)) for k, s in source.splits.items()}
        return config.make("data", source=replace(source, splits=splits, sites=[self.name]))


@contextmanager
def _kept_in(path: Path, features: Features) -> Iterator[Features]:
    """The encoder comes with an evaluation's first question, and its features serve all."""
    stored = load_sealed(path) if path.exists() else {}
    for split, rows in unnest("rows", stored).items():
        features.fill(split, rows, stored[split].to(next(features.encoder.parameters()).device))
    yield features
    known = {split: is_known.nonzero()[:, 0] for split, (is_known, _) in features.known.items()}
    if not stored or any(len(each) > len(stored[split]) for split, each in known.items()):
        _kept(
            path, nest("rows", known) | {s: features.of(s, each).cpu() for s, each in known.items()}
        )


def _as_bool(key: str, text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise UsageError(f"{key} in --node-config cannot be {text}: write true or false")
    return text.lower() == "true"


def _kept(path: Path, tensors: Weights) -> Weights:
    """These tensors, which are stored for later messages; or else those that were stored."""
    if not tensors:
        return load_sealed(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    save_sealed(tensors, path)
    return tensors


def _held(folder: Path, done: int, weights: Weights) -> Weights:
    """The weights of this round. Those of an earlier one must never stand in for them."""
    if weights:
        for stale in folder.glob("held-*.safetensors"):
            stale.unlink()
    return _kept(folder / f"held-{done:d}.safetensors", weights)


def _go_back(states: ClientStates, request: VisitRequest) -> None:
    """To the state that the server knows of. A reply that it never got leaves no trace."""
    states.keep_only({(request.client, r) for r in (request.state, request.checkpointed) if r})
    states.load_state_dict({"rounds": {request.client: request.state} if request.state else {}})


app = site_app(lambda settings, run, kind, content: Node(settings).answer(kind, content))
