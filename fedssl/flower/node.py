"""A site's half: its own images, and the client of a `Federation` that holds them."""

import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np
import torch
from flwr.app import Context, Error, RecordDict
from flwr.app import Message as Envelope
from flwr.clientapp import ClientApp

from fedssl.callbacks.site_rows import ALONE, TOTALS, UNTOUCHED, SiteRows
from fedssl.data import Assignment, ImageData
from fedssl.data.sources import Hints, open_source
from fedssl.data.stored_split import write_split
from fedssl.errors import UsageError
from fedssl.evaluation.features import Features
from fedssl.exchange.query import HeadQuery, Query
from fedssl.exchange.steps.secure_sum import fewest_in_sum
from fedssl.exchange.steps.withholding import Withholding
from fedssl.federation import Federation, Message, Weights
from fedssl.flower import records
from fedssl.flower.deployable import config_at_site
from fedssl.flower.internals import ErrorCode
from fedssl.flower.masking import Masker
from fedssl.flower.policy import Policy, Refusal, refuse
from fedssl.flower.sent_log import log_sent
from fedssl.flower.site_folder import SiteFolder
from fedssl.flower.site_groups import against_split_groups
from fedssl.flower.site_head import SiteHead
from fedssl.flower.site_results import SiteResults
from fedssl.flower.site_split import as_split_before
from fedssl.flower.terms import CLASSIFIER, STATISTICS, Terms, load_bundle
from fedssl.flower.wire import Payload, VisitRequest, from_halves
from fedssl.heads.queries import BadQuery
from fedssl.models import Encoder
from fedssl.models.freezing import frozen_tensors
from fedssl.models.heads import CohortVerification, MomentVerification
from fedssl.run.config import Config
from fedssl.run.parts import make_classifier, make_parts
from fedssl.runtime.files import SPLIT_FILE
from fedssl.runtime.products import quick_products
from fedssl.runtime.ranks import Ranks
from fedssl.runtime.seeding import seeded
from fedssl.runtime.text import printable
from fedssl.site.client_states import ClientStates
from fedssl.site.weights import copy_into, weights_of
from fedssl.version import __version__


class Node:
    """It may be made anew for each message, so all that must last is on the disk."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.policy = Policy.of(settings)
        self._terms: Terms | None = None
        self._built: tuple[object, Federation] | None = None
        self._has_scored_encoder = False
        self._head: SiteHead | None = None

    @quick_products()
    def answer(self, kind: str, content: RecordDict) -> RecordDict:
        """Every reply is made here: held against the policy, masked, and logged."""
        message = Payload.unpack(content)
        run, question = message.facts.get("run"), message.facts.get("task")
        about = {"run": run and f"{run:x}", "round": message.facts.pop("round", None)}
        try:
            reply = self._reply(kind, message)
        except (Refusal, BadQuery) as refusal:
            print(f"{printable(self.policy.site)} refused, as {refusal}.", flush=True)
            reply = Payload({"refused": str(refusal)})
        log_sent(self.policy.file("sent", ".jsonl"), kind, about | {"question": question}, reply)
        return reply.pack()

    def hello(self) -> Payload:
        return Payload({"name": self.policy.site, "version": __version__})

    def count(self) -> Payload:
        data = self._data(self.config)
        for note in data.notes:
            print(printable(note), flush=True)
        if not (self.config.is_changed("privacy") or self.config["classifier.epsilon"]):
            return Payload({"images": len(data.train), "range": data.range})
        if data.has_own_range:
            raise Refusal("under a privacy budget its images need a --data.range")
        return Payload({})

    def visit(self, payload: Payload, company: int) -> Payload:
        """`company` is the fewest sites whose sum the server can see."""
        request = VisitRequest(**payload.facts)
        federation = self._federation(request, payload.frozen)
        if (query := federation.query_named(request.task)) is None:
            raise Refusal(f"its code has no query {printable(request.task)}")
        refuse(self.policy.against_query(query.kind))
        if query.kind == STATISTICS and _sends_mean_embedding(federation):
            refuse(self.policy.against_moments_over(company if federation.secure_threshold else 1))
        refuse(_against_too_little_noise(federation, company, request.rounds, self.config))
        if federation.states:
            _go_back(federation.states, request)
        weights, steps = payload.weights, federation.protection.steps(query)
        if request.is_held or not query.is_update:
            weights = self._folder(request).held(request.done, weights)
        message = Message(from_halves(weights), payload.extras).to(federation.device)
        site = federation.simulator.site(federation.clients[0], message, request.progress)
        steps = [Withholding(), *steps] if federation.privacy else steps
        update, log = federation.simulator.visit(site, query, steps)
        if federation.states:
            federation.states.flush()
        logged = {name: float(value) for name, value in log.metrics.items()}
        facts = {"weight": float(update.weight), "images": log.images_seen, "logged": logged}
        return Payload({} if federation.privacy else facts, update.delta, update.extras)

    def question(self, kind: str, payload: Payload, company: int) -> Payload:
        """`company` is the fewest sites whose sum the server can see."""
        refuse(self.policy.against_query(CLASSIFIER))
        request, classifier = VisitRequest(**payload.facts), make_classifier(self.config)
        run, name = self._federation(request, payload.frozen), request.task
        folder = self._folder(request)
        is_fitting, is_row = kind == records.SUMS and name != TOTALS, name in (ALONE, UNTOUCHED)
        if is_row != (kind == records.ROW) or not classifier.applies_to(run):
            raise Refusal(f"the run's terms have no query {printable(name)}")
        if run.method.adapter.trains:  # the encoder comes once, and the site may restart after it
            if weights := payload.weights if is_fitting else {}:
                folder.forget_features()
            if weights or not self._has_scored_encoder:
                copy_into(weights_of(run.method.encoder), folder.kept("scored", weights))
                self._has_scored_encoder = True
        is_kept = not run.method.adapter.trains or request.done in (0, request.rounds)
        if run.secure_threshold:  # later questions need all sites, which must not change the gate
            company = min(company, fewest_in_sum(request.clients, run.secure_threshold))
        self._head = self._head or SiteHead(self.policy, classifier, run)
        with folder.keeping(Features(run.method.encoder, run.data, is_kept=is_kept)) as features:
            results = SiteResults(self.policy, request.run)
            question: Query
            if is_row:
                rows = SiteRows(run, features, self._head.report_for, results.keep)
                question = rows.query(name, request.progress)
            elif is_fitting or classifier.is_private:
                question = self._head.query(name, features, company, folder)
            else:
                question = HeadQuery(name, results.totals)
            message = Message(payload.weights, payload.extras)
            site = run.simulator.site(run.clients[0], message, request.progress)
            update, _ = run.simulator.visit(site, question, run.protection.steps(question))
        agrees = not run.secure_threshold if self.policy.own_row is None else self.policy.own_row
        return Payload(
            {}, extras=update.extras if not is_row or (agrees and not classifier.is_private) else {}
        )

    def _reply(self, kind: str, message: Payload) -> Payload:
        facts = message.facts
        masker = Masker(self.policy.file("masks", f"-{facts.get('run', 0):x}.secrets"))
        if kind == records.HELLO:
            return self.hello()
        if kind == records.KEYS:
            return Payload({"masking": masker.advertise()})
        if kind == records.SHARE:
            refuse(self.policy.against_sum_of(facts["threshold"]))
            sealed = masker.share(facts["me"], facts["keys"], facts["threshold"])
            return Payload({"masking": sealed})
        if kind == records.UNMASK:
            return Payload({"masking": masker.reveal(facts["survivors"])})
        self._accept(Terms(**facts.pop("terms")))
        if kind == records.COUNT:
            return self.count()
        if (sealed := facts.pop("sealed", None)) is None and kind != records.ROW:
            refuse(self.policy.against_plain_answers())
        company = 1 if sealed is None else masker.threshold()
        reply = self._answer_once(kind, message, company)
        if sealed is not None:
            sets = reply.weights, reply.extras
            reply = Payload({}, *({name: t.cpu() for name, t in each.items()} for each in sets))
            masker.mask(reply.tensors(), sealed)
        return reply

    def _answer_once(self, kind: str, message: Payload, company: int) -> Payload:
        """Returns the same answer if an exchange is tried again, with the same noise."""
        exchange = f"{message.facts.pop('exchange', None) or uuid4()} {kind} {company}"
        folder = self._folder(VisitRequest(**message.facts))
        if (reply := folder.answer_in(exchange)) is None:
            is_visit = kind == records.VISIT
            reply = (
                self.visit(message, company) if is_visit else self.question(kind, message, company)
            )
            folder.keep_answer(exchange, reply)
        return reply

    def _accept(self, terms: Terms) -> None:
        """Nothing that the terms name is imported or opened before this."""
        if terms != self._terms:
            (file := self.policy.file("terms", ".json")).parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(terms.as_file())  # for review, even if they are refused
            refuse(self.policy.objections(terms))
            load_bundle(terms)
            self.config, self._built = config_at_site(terms.flags, self.policy.flags), None
            self._terms = terms

    def _folder(self, request: VisitRequest) -> SiteFolder:
        root = Path(self.policy.root).expanduser()
        return SiteFolder(root / "sites" / f"{request.run:x}-{request.client:d}")

    def _federation(self, request: VisitRequest, frozen: Weights) -> Federation:
        """The one of the last message, if that will do."""
        key = replace(request, done=0, task="", state=None, checkpointed=None, is_held=False)
        if frozen or not self._built or self._built[0] != key:
            self._built, self._has_scored_encoder = None, False  # two are never in memory
            self._head = None
            self._built = key, self._build(request, frozen)
        return self._built[1]

    def _build(self, request: VisitRequest, frozen: Weights) -> Federation:
        config, folder = self.config, self._folder(request)
        folder.path.mkdir(0o700, parents=True, exist_ok=True)
        has_begun = request.has_first_split or (folder.path / SPLIT_FILE).exists()
        folder.check(data := self._data(config, folder.path if has_begun else None))
        write_split(data.split_keys, folder.path)
        with seeded(config["seed"], "constructors"):
            everything, others = [np.arange(len(data.train))], request.clients - 1
            own_part = Assignment(
                everything, is_natural=True, first=request.client, elsewhere=others
            )
            parts = make_parts(config) | {"partition": own_part}
            federation: Federation = config.make(
                "federation", data=data, client_folder=folder.path, **parts
            )
        if federation.account:  # it could not tell if this is the only site
            federation.account.is_cohort_public = True
        # The weights may come from a pretrained encoder that only the server has.
        for encoder in (m for m in federation.modules() if isinstance(m, Encoder)):
            encoder.scaling |= request.scaling  # which the site's own files are saved with
            for name, values in request.scaling.items():
                encoder.get_buffer(name).copy_(torch.tensor(values).view(-1, 1, 1))
        if own := frozen_tensors(federation.method):
            copy_into(own, folder.kept("frozen", frozen))
        device = torch.empty(0, device=config.make("hardware").device_type).device
        federation.to(device).prepare(Ranks(device=device), request.rounds)
        federation.open_sites()
        return federation

    def _data(self, config: Config, split: Path | None = None) -> ImageData:
        """Split as a simulation splits a site of this name."""
        policy = self.policy
        root = Path(policy.root).expanduser()
        has_targets = bool(config["data.targets"] or policy.tables)
        hints = Hints(encoding=policy.encoding, group=config["data.group"], has_targets=has_targets)
        source = open_source(policy.source, root, download=False, hints=hints)
        splits = {k: replace(s, sites=np.zeros(len(s), int)) for k, s in source.splits.items()}
        source = replace(source, splits=splits, sites=[policy.site])
        refuse(against_split_groups(policy, config, source))

        def make(stored: Path | None) -> ImageData:
            return config.make("data", source=source, split=stored and str(stored))

        is_gated = config["classifier.enabled"] and not config["classifier.epsilon"]
        return as_split_before(policy, config, make) if is_gated and not split else make(split)


def failure_of(error: Exception) -> Error:
    """The cause, which may name a file, stays in the site's log."""
    with suppress(OSError):  # the disk under the log may be full
        if isinstance(error, UsageError):
            print("error:", printable(error), file=sys.stderr, flush=True)
        else:
            traceback.print_exception(error)
    reason = f"{type(error).__name__}: see the site's own log"
    return Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, reason)


def _sends_mean_embedding(federation: Federation) -> bool:
    """Returns whether the site's statistics hold its vector for user verification."""
    heads = CohortVerification, MomentVerification
    return any(isinstance(module, heads) for module in federation.modules())


def _against_too_little_noise(
    federation: Federation, company: int, rounds: int, config: Config
) -> Iterator[str]:
    """Yields an objection if the site's share would not make up the noise that the terms state."""
    if account := federation.account:
        if company < (needed := account.min_sites_in_sum(federation.protection.secure_sum)):
            yield f"its noise is a share for sums of {needed} sites, and this may have {company}"
        if account.privacy.epsilon and rounds != config["rounds"]:
            yield f"the run has {config['rounds']} rounds, and asks for the noise of {rounds}"


def _go_back(states: ClientStates, request: VisitRequest) -> None:
    """To the state that the server knows of. A reply that it never got leaves no trace."""
    states.keep_only({(request.client, r) for r in (request.state, request.checkpointed) if r})
    states.load_state_dict({"rounds": {request.client: request.state} if request.state else {}})


def _handle(envelope: Envelope, context: Context) -> Envelope:
    try:
        answer = Node(context.node_config).answer(envelope.metadata.message_type, envelope.content)
    except Exception as error:
        return Envelope(failure_of(error), reply_to=envelope)
    return Envelope(answer, reply_to=envelope)


app = ClientApp()
for _category, _, _action in (kind.partition(".") for kind in records.KINDS):
    getattr(app, _category)(_action or "default")(_handle)
