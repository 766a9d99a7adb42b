"""A real site's side of a deployment: it checks each message, answers it, and masks the answer.

The terms are what a run asks of the site, and the policy (`site.toml`) is what the site allows. To
mask an answer is to hide it by secure aggregation. A head is the small model that is fitted on the
encoder's features, and a site's row is its line of scores in `sites.csv`.
"""

import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from uuid import uuid4

from flwr.app import Context, Error, RecordDict
from flwr.app import Message as Envelope
from flwr.clientapp import ClientApp

from fedssl.callbacks.site_rows import ALONE, TOTALS, UNTOUCHED, SiteRows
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
from fedssl.flower.site_federation import build_federation, load_site_data
from fedssl.flower.site_folder import SiteFolder
from fedssl.flower.site_head import SiteHead
from fedssl.flower.site_results import SiteResults
from fedssl.flower.terms import CLASSIFIER, STATISTICS, Terms, load_bundle
from fedssl.flower.wire import Payload, VisitRequest, from_halves
from fedssl.heads.queries import BadQuery
from fedssl.models.heads import CohortVerification, MomentVerification
from fedssl.run.config import Config
from fedssl.run.parts import make_classifier
from fedssl.runtime.products import quick_products
from fedssl.runtime.text import printable
from fedssl.site.client_states import ClientStates
from fedssl.site.weights import copy_into, weights_of
from fedssl.version import __version__


class Node:
    """Answers the server's messages for one site, as far as the site's policy allows.

    It may be made anew for each message, so all that must last is on the disk. Several methods take
    `min_sites`, which is the fewest sites over which the server could see a sum with this answer.
    That is 1 without secure aggregation.

    Args:
        settings: The entries of `site.toml`.
    """

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.policy = Policy.of(settings)
        self._terms: Terms | None = None
        self._built: tuple[object, Federation] | None = None
        self._has_scored_encoder = False
        self._head: SiteHead | None = None

    @quick_products()
    def answer(self, kind: str, content: RecordDict) -> RecordDict:
        """Returns the reply to a message of this type, which may be a refusal, and logs it.

        Every reply that leaves the site is made here.
        """
        message = Payload.unpack(content)
        run, query_name = message.facts.get("run"), message.facts.get("task")
        about = {"run": run and f"{run:x}", "round": message.facts.pop("round", None)}
        try:
            reply = self._reply(kind, message)
        except (Refusal, BadQuery) as refusal:
            print(f"{printable(self.policy.site)} refused, as {refusal}.", flush=True)
            reply = Payload({"refused": str(refusal)})
        log_sent(self.policy.file("sent", ".jsonl"), kind, about | {"question": query_name}, reply)
        return reply.pack()

    def hello(self) -> Payload:
        """Returns the site's name and its version of fedssl."""
        return Payload({"name": self.policy.site, "version": __version__})

    def count(self) -> Payload:
        """Reads the images, and returns the number for training and the range of raw values.

        The facts are `images` and `range`. With a privacy budget, the reply is empty.
        """
        data = load_site_data(self.policy, self.config)
        for note in data.notes:
            print(printable(note), flush=True)
        if not (self.config.is_changed("privacy") or self.config["classifier.epsilon"]):
            return Payload({"images": len(data.train), "range": data.range})
        if data.has_own_range:
            raise Refusal("under a privacy budget its images need a --data.range")
        return Payload({})

    def visit(self, payload: Payload, min_sites: int) -> Payload:
        """Runs the site's client for one query of a round, such as training, and returns its reply.

        The reply's weights and extras are those of the client's `Update`. Its facts are `weight`
        (the update's weight in the average), `images` (how many were seen) and `logged` (the
        metrics). With `--privacy`, it has no facts.
        """
        request = VisitRequest(**payload.facts)
        federation = self._federation(request, payload.frozen)
        if (query := federation.query_named(request.task)) is None:
            raise Refusal(f"its code has no query {printable(request.task)}")
        refuse(self.policy.against_query(query.kind))
        if query.kind == STATISTICS and _sends_mean_embedding(federation):
            refuse(
                self.policy.against_moments_over(min_sites if federation.secure_threshold else 1)
            )
        refuse(_objections_to_noise(federation, min_sites, request.rounds, self.config))

        if federation.states:
            _roll_back(federation.states, request)
        weights, steps = payload.weights, federation.protection.steps(query)
        if request.is_held or not query.is_update:
            stored = self._folder(request).weights_of_round(request.done, weights)
            # A file gives its tensors in a random order, on which the rounding of a norm depends.
            weights = {name: stored[name] for name in federation.weights}
        message = Message(from_halves(weights), payload.extras).to(federation.device)
        site = federation.simulator.site(federation.clients[0], message, request.progress)
        steps = [Withholding(), *steps] if federation.privacy else steps
        update, log = federation.simulator.visit(site, query, steps)
        if federation.states:
            federation.states.flush()

        logged = {name: float(value) for name, value in log.metrics.items()}
        facts = {"weight": float(update.weight), "images": log.images_seen, "logged": logged}
        return Payload({} if federation.privacy else facts, update.delta, update.extras)

    def answer_for_head(self, kind: str, payload: Payload, min_sites: int) -> Payload:
        """Answers a query for a head: with sums over the site's features, or its row of scores."""
        refuse(self.policy.against_query(CLASSIFIER))
        request, classifier = VisitRequest(**payload.facts), make_classifier(self.config)
        run, name = self._federation(request, payload.frozen), request.task
        folder = self._folder(request)
        is_fitting = kind == records.SUMS and name != TOTALS
        is_row = name in (ALONE, UNTOUCHED)
        if is_row != (kind == records.ROW) or not classifier.applies_to(run):
            raise Refusal(f"the run's terms have no query {printable(name)}")

        if run.method.adapter.trains:
            self._load_scored_encoder(run, folder, payload.weights if is_fitting else {})
        if run.secure_threshold:  # later queries need all sites, which must not change the gate
            min_sites = min(min_sites, fewest_in_sum(request.clients, run.secure_threshold))
        self._head = self._head or SiteHead(self.policy, classifier, run)
        is_kept = not run.method.adapter.trains or request.done in (0, request.rounds)
        features = Features(run.method.encoder, run.data, is_kept=is_kept)
        with folder.keeping_features(features):
            results = SiteResults(self.policy, request.run)
            query: Query
            if is_row:
                rows = SiteRows(run, features, self._head.report_for, results.keep)
                query = rows.query(name, request.progress)
            elif is_fitting or classifier.is_private:
                query = self._head.query(name, features, min_sites, folder)
            else:
                query = HeadQuery(name, results.totals)
            message = Message(payload.weights, payload.extras)
            site = run.simulator.site(run.clients[0], message, request.progress)
            update, _ = run.simulator.visit(site, query, run.protection.steps(query))

        # A row is never masked, so under secure aggregation it needs the site's express consent.
        sends_row = not run.secure_threshold if self.policy.own_row is None else self.policy.own_row
        if is_row and (classifier.is_private or not sends_row):
            return Payload({})
        return Payload({}, extras=update.extras)

    def _load_scored_encoder(self, run: Federation, folder: SiteFolder, weights: Weights) -> None:
        """Loads the encoder that is being evaluated.

        Its weights come only with an evaluation's first query, and the site may restart after that.
        """
        if weights:
            folder.forget_features()
        if weights or not self._has_scored_encoder:
            copy_into(weights_of(run.method.encoder), folder.store_or_load("scored", weights))
            self._has_scored_encoder = True

    def _reply(self, kind: str, message: Payload) -> Payload:
        """Returns the reply to any type of message, or raises `Refusal`."""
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
        sealed = facts.pop("sealed", None)  # the neighbours' shares, under secure aggregation
        if sealed is None and kind != records.ROW:
            refuse(self.policy.against_plain_answers())
        min_sites = 1 if sealed is None else masker.threshold()
        reply = self._answer_once(kind, message, min_sites)
        if sealed is not None:
            weights = {name: tensor.cpu() for name, tensor in reply.weights.items()}
            extras = {name: tensor.cpu() for name, tensor in reply.extras.items()}
            reply = Payload({}, weights, extras)
            masker.mask(reply.tensors(), sealed)
        return reply

    def _answer_once(self, kind: str, message: Payload, min_sites: int) -> Payload:
        """Computes and stores the answer to a query, and returns it before it is masked.

        If an exchange is tried again, it gets the same answer, with the same noise.
        """
        exchange = f"{message.facts.pop('exchange', None) or uuid4()} {kind} {min_sites}"
        folder = self._folder(VisitRequest(**message.facts))
        if (reply := folder.stored_answer(exchange)) is None:
            if kind == records.VISIT:
                reply = self.visit(message, min_sites)
            else:
                reply = self.answer_for_head(kind, message, min_sites)
            folder.store_answer(exchange, reply)
        return reply

    def _accept(self, terms: Terms) -> None:
        """Takes the run's terms as the site's config, or refuses them.

        Nothing that they name is imported or opened before the policy has allowed it.
        """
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
        """Returns the `Federation` that runs this site's client, cached between messages.

        It is built again if the message brings `frozen` weights, or if the request differs in more
        than its round, query and state, as it does when another site has joined.
        """
        key = replace(request, done=0, task="", state=None, checkpointed=None, is_held=False)
        if frozen or not self._built or self._built[0] != key:
            self._built, self._has_scored_encoder = None, False  # two are never in memory
            self._head = None
            self._built = (
                key,
                build_federation(self.policy, self.config, self._folder(request), request, frozen),
            )
        return self._built[1]


def failure_of(error: Exception) -> Error:
    """Logs the error at the site, and returns one for the server that names only its class.

    Its message may name a file, and so stays in the site's log.
    """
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


def _objections_to_noise(
    federation: Federation, min_sites: int, rounds: int, config: Config
) -> Iterator[str]:
    """Yields an objection if the request would get less privacy noise than the terms state.

    Each site adds only a share of the noise. That is too little if the sum may have fewer sites
    than the share was computed for. With a budget ε, the number of rounds must match too.
    """
    if account := federation.account:
        if min_sites < (needed := account.min_sites_in_sum(federation.protection.secure_sum)):
            yield f"its noise is a share for sums of {needed} sites, and this may have {min_sites}"
        if account.privacy.epsilon and rounds != config["rounds"]:
            yield f"the run has {config['rounds']} rounds, and asks for the noise of {rounds}"


def _roll_back(states: ClientStates, request: VisitRequest) -> None:
    """Takes the client back to the state that the server knows of, and deletes any later one.

    So a reply that the server never got leaves no trace.
    """
    states.keep_only(
        {(request.client, round) for round in (request.state, request.checkpointed) if round}
    )
    states.load_state_dict({"rounds": {request.client: request.state} if request.state else {}})


def _handle(envelope: Envelope, context: Context) -> Envelope:
    """Answers one message for Flower's `ClientApp`, with the node's config as the policy."""
    try:
        answer = Node(context.node_config).answer(envelope.metadata.message_type, envelope.content)
    except Exception as error:
        return Envelope(failure_of(error), reply_to=envelope)
    return Envelope(answer, reply_to=envelope)


# For Flower's stock SuperNode, which makes a new `Node` for each message.
app = ClientApp()
for _category, _, _action in (kind.partition(".") for kind in records.KINDS):
    getattr(app, _category)(_action or "default")(_handle)
