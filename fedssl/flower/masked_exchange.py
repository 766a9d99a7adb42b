"""The server's side of secure aggregation: the three messages around the one that is masked."""

from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import replace
from itertools import islice
from typing import Any

from fedssl.flower.masking import unmask
from fedssl.flower.records import KEYS, SHARE, UNMASK
from fedssl.flower.wire import Payload

BySite = MutableMapping[str, Payload]
# Sends messages of a type, and waits for so many replies at least.
Ask = Callable[[str, Mapping[str, Payload], int], BySite]


def ask_masked(
    ask: Ask, kind: str, payloads: Mapping[str, Payload], threshold: int, enough: int
) -> BySite:
    """Replies whose tensors mean nothing but in their sum; none if under `threshold` came."""
    about = {key: next(iter(payloads.values())).facts[key] for key in ("run", "round")}

    def stage(kind: str, facts: Mapping[str, dict[str, Any]], enough: int) -> dict[str, Any]:
        if len(facts) < threshold:
            return {}
        asked = {site: Payload(about | own) for site, own in facts.items()}
        return {site: reply.facts["masking"] for site, reply in ask(kind, asked, enough).items()}

    keys = stage(KEYS, {site: {} for site in payloads}, enough)
    invitation = {"keys": keys, "threshold": threshold}
    sealed = stage(SHARE, {site: invitation | {"me": site} for site in keys}, enough)
    if len(sealed) < threshold:
        return {}
    asked = {}
    for site in sealed:
        letters = {sender: theirs[site] for sender, theirs in sealed.items()}
        asked[site] = replace(payloads[site], facts=payloads[site].facts | {"sealed": letters})
    replies = ask(kind, asked, enough)
    survivors = list(replies)
    revealed = stage(UNMASK, {site: {"survivors": survivors} for site in survivors}, threshold)
    if len(revealed) < threshold:
        return {}
    first = replies[survivors[0]]
    unmask(first.tensors(), keys, survivors, list(islice(revealed.values(), threshold)))
    replies[survivors[0]] = first
    return replies
