"""The server's side of secure aggregation: the three messages around the one that is masked."""

import random
from collections.abc import Callable, Collection, Mapping, MutableMapping, Sequence
from dataclasses import replace
from typing import Any

from fedssl.exchange.steps.secure_sum import MAX_NEIGHBOURS
from fedssl.flower.masking import unmask
from fedssl.flower.records import KEYS, SHARE, UNMASK
from fedssl.flower.wire import Payload

BySite = MutableMapping[str, Payload]
# Sends messages of a type, and waits for so many replies at least.
Ask = Callable[[str, Mapping[str, Payload], int], BySite]


def ask_masked(
    ask: Ask,
    kind: str,
    payloads: Mapping[str, Payload],
    fewest: int,
    enough: int,
    opening: Callable[[Collection[str]], None] = lambda sites: None,
) -> BySite:
    """Returns replies whose tensors mean nothing but in their sum, or none if too few came.

    Args:
        fewest: How many sites it takes to open the sum.
        enough: How many must be in it, which is no fewer.
        opening: Is told the sites of the sum, before any of them is asked to unmask.
    """
    facts = next(iter(payloads.values())).facts
    about = {key: facts[key] for key in ("run", "round", "task") if key in facts}

    def stage(kind: str, facts: Mapping[str, dict[str, Any]], enough: int) -> dict[str, Any]:
        if len(facts) < enough:
            return {}
        asked = {site: Payload(about | own) for site, own in facts.items()}
        return {site: reply.facts["masking"] for site, reply in ask(kind, asked, enough).items()}

    keys = stage(KEYS, {site: {} for site in payloads}, enough)
    groups = groups_of(list(keys))
    threshold = fewest if len(keys) <= MAX_NEIGHBOURS else (MAX_NEIGHBOURS + 1) // 2
    invitations = {
        site: {"me": site, "threshold": threshold, "keys": {other: keys[other] for other in group}}
        for site, group in groups.items()
    }
    if len(sealed := stage(SHARE, invitations, enough)) < enough:
        return {}
    asked = {}
    for site in sealed:
        letters = {sender: sealed[sender][site] for sender in groups[site] if sender in sealed}
        asked[site] = replace(payloads[site], facts=payloads[site].facts | {"sealed": letters})
    if len(replies := ask(kind, asked, enough)) < enough:
        return {}
    opening(list(replies))
    near = {site: [other for other in groups[site] if other in replies] for site in sealed}
    waited_for = fewest if len(keys) <= MAX_NEIGHBOURS else len(replies)
    revealed = stage(UNMASK, {site: {"survivors": near[site]} for site in replies}, waited_for)
    shares = {site: [revealed[o][site] for o in near[site] if o in revealed] for site in sealed}
    if min(map(len, shares.values())) < threshold:
        return {}
    first = replies[site := next(iter(replies))]
    unmask(first.tensors(), keys, near, {site: own[:threshold] for site, own in shares.items()})
    replies[site] = first
    return replies


def groups_of(sites: Sequence[str]) -> dict[str, list[str]]:
    """Those with whom each site shares masks, itself among them.

    Very many sites stand in a ring, so the groups overlap and only the sum of all can be opened.
    """
    if len(sites) <= MAX_NEIGHBOURS:
        return {site: list(sites) for site in sites}
    ring, reach = random.SystemRandom().sample(sites, len(sites)), (MAX_NEIGHBOURS - 1) // 2
    return {
        site: [ring[(place + step) % len(ring)] for step in range(-reach, reach + 1)]
        for place, site in enumerate(ring)
    }
