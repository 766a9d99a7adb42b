"""The server's side of secure aggregation (SecAgg+), which takes four messages to each site.

1. `KEYS`: each site makes new keys, and sends the public ones.
2. `SHARE`: each site splits its secrets into shares, encrypted for each of its neighbours.
3. The query itself, with those shares. Each site answers, and masks its answer.
4. `UNMASK`: each site reveals the shares by which the server removes the masks from the sum.

A site's neighbours are the sites with which it shares masks. `masking.py` has the cryptography.
"""

import random
from collections.abc import Callable, Collection, Mapping, MutableMapping, Sequence
from dataclasses import replace
from typing import Any

from fedssl.exchange.steps.secure_sum import MAX_NEIGHBOURS
from fedssl.flower.masking import unmask
from fedssl.flower.records import KEYS, SHARE, UNMASK
from fedssl.flower.wire import Payload

BySite = MutableMapping[str, Payload]
# Sends messages of a type, and waits for at least the given number of replies.
Ask = Callable[[str, Mapping[str, Payload], int], BySite]


def ask_masked(
    ask: Ask,
    kind: str,
    payloads: Mapping[str, Payload],
    min_replies: int,
    enough: int,
    before_opening: Callable[[Collection[str]], None] = lambda sites: None,
) -> BySite:
    """Runs a query under secure aggregation, and returns each site's masked reply, by name.

    Only the sum of the replies' tensors is meaningful. The result is empty if too few sites replied
    at any stage.

    Args:
        ask: Sends one stage's messages.
        kind: The type of the message that carries the query.
        payloads: The query for each site, by name.
        min_replies: How many sites it takes to unmask the sum.
        enough: How many must be in the sum, which is no fewer.
        before_opening: Is told the sites of the sum, before any of them is asked to unmask.
    """
    query_facts = next(iter(payloads.values())).facts
    about = {key: query_facts[key] for key in ("run", "round", "task") if key in query_facts}

    def stage(kind: str, facts: Mapping[str, dict[str, Any]], enough: int) -> dict[str, Any]:
        """Sends each site its facts, unless too few are left, and returns what each replies."""
        if len(facts) < enough:
            return {}
        asked = {site: Payload(about | own) for site, own in facts.items()}
        return {site: reply.facts["masking"] for site, reply in ask(kind, asked, enough).items()}

    keys = stage(KEYS, {site: {} for site in payloads}, enough)
    neighbours, are_all_neighbours = neighbours_of(list(keys)), len(keys) <= MAX_NEIGHBOURS
    threshold = min_replies if are_all_neighbours else (MAX_NEIGHBOURS + 1) // 2

    invitations = {
        site: {"me": site, "threshold": threshold, "keys": {other: keys[other] for other in others}}
        for site, others in neighbours.items()
    }
    sealed = stage(SHARE, invitations, enough)  # by sender, and then by recipient
    if len(sealed) < enough:
        return {}

    queries = {}
    for site in sealed:
        letters = {sender: sealed[sender][site] for sender in neighbours[site] if sender in sealed}
        queries[site] = replace(payloads[site], facts=payloads[site].facts | {"sealed": letters})
    replies = ask(kind, queries, enough)
    if len(replies) < enough:
        return {}

    before_opening(list(replies))
    survivors = {site: [other for other in neighbours[site] if other in replies] for site in sealed}
    waited_for = min_replies if are_all_neighbours else len(replies)
    revealed = stage(UNMASK, {site: {"survivors": survivors[site]} for site in replies}, waited_for)
    shares = {
        site: [revealed[other][site] for other in others if other in revealed][:threshold]
        for site, others in survivors.items()
    }
    if min(map(len, shares.values())) < threshold:
        return {}

    # All that must come off the sum comes off one reply. A `Spool` gives a copy, so store it again.
    first_site = next(iter(replies))
    reply = replies[first_site]
    unmask(reply.tensors(), keys, survivors, shares)
    replies[first_site] = reply
    return replies


def neighbours_of(sites: Sequence[str]) -> dict[str, list[str]]:
    """Returns, for each site, the sites with which it shares masks, itself among them.

    Up to `MAX_NEIGHBOURS` sites are all each other's neighbours. More are put in a ring in random
    order, and each gets those nearest to it. These neighbourhoods overlap, so that still only the
    sum of all can be unmasked.
    """
    if len(sites) <= MAX_NEIGHBOURS:
        return {site: list(sites) for site in sites}
    ring, reach = random.SystemRandom().sample(sites, len(sites)), (MAX_NEIGHBOURS - 1) // 2
    return {
        site: [ring[(place + step) % len(ring)] for step in range(-reach, reach + 1)]
        for place, site in enumerate(ring)
    }
