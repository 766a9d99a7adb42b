"""The server's side of the gate: it adds up the sites' counts, and tells them what may join.

No site can know by itself whether the changes at all sites together touch enough groups.
`fedssl.heads.gate` explains intakes and slots, and `Gate.answer` the queries that are sent here.
"""

import secrets
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fedssl.errors import UsageError
from fedssl.heads.gate.rules import (
    CORRECTED,
    FILLED,
    HELD_OUT,
    LABELS,
    LEDGER_KINDS,
    MIN_GROUPS,
    NEW,
    UNLABELLED,
    jitter_scales,
)
from fedssl.heads.sums import Ask, Sums
from fedssl.heads.task import Task
from fedssl.site.messages import nest, unnest

# It is above the rounding of a secure sum of shares, and below one image's share of an intake.
_SHARE_TOLERANCE = 1e-7


class Admission(NamedTuple):
    """What the gates admitted and kept back, summed over all sites.

    Attributes:
        terms: What every later query must tell the sites: which intakes are whole, and the ledgers'
            revision.
        sizes: How many images and groups each split's sums are over.
        waiting: How many training images have a new or changed label that has not joined yet.
        left_out: How many labelled images cannot be used because their intake is not whole.
        unlabelled_kept_back: How many unlabelled images cannot be used, for either reason.
        held_out_waiting: The same as `waiting`, for `val` and for `test`.
        held_out_left_out: The same as `left_out`, for `val` and for `test`.
    """

    terms: Sums
    sizes: Sums
    waiting: int
    left_out: int
    unlabelled_kept_back: int
    held_out_waiting: dict[str, int]
    held_out_left_out: dict[str, int]


def admit(task: Task, ask: Ask, counts: Sums, as_terms: Callable[[Sums], Sums]) -> Admission:
    """Has the sites admit each kind of change that touches enough groups over all sites.

    Args:
        task: What is fitted.
        ask: Sends a query to all sites.
        counts: The sum of the sites' answers to the census.
        as_terms: Renames tensors so that the sites take them as terms.
    """
    # An earlier admission that lost a site midway has left an intake that can never be whole.
    unfinished = {kind: _is_unfinished(unnest(kind, counts)) for kind in LEDGER_KINDS}
    if any(slots.any() for slots in unfinished.values()):
        counts = ask("dissolve", {f"{kind}/slots": slots for kind, slots in unfinished.items()})

    # For each kind of change and each column of labels, whether it touches enough groups.
    joins = counts["groups"].round() >= MIN_GROUPS
    args = {"joins": joins, "changed": counts[f"{LABELS}/changed"] > 0.5}
    args |= _column_statistics(task, ask, joins)

    whole = {f"{kind}/whole": _is_whole(counts[f"{kind}/share"]) for kind in LEDGER_KINDS}
    for split in HELD_OUT:  # a few deleted labels are still scored, and more end their intake
        whole[f"{split}/whole"] &= counts[f"{split}/emptied"].round() < MIN_GROUPS
    args |= _held_out_changes(ask, counts, as_terms(whole))

    has_intake = {LABELS: bool(joins[NEW].any()), UNLABELLED: _has_enough_unlabelled(counts)}
    has_intake |= {split: bool(args[f"{split}/joins"][NEW].any()) for split in HELD_OUT}
    for kind in filter(has_intake.get, LEDGER_KINDS):
        ledger_counts = unnest(kind, counts)
        slot = _free_slot(ledger_counts)
        whole[f"{kind}/whole"][slot] = True
        intake = {
            "images": ledger_counts["new_images"].round(),
            "groups": ledger_counts["new_groups"].round(),
            "slot": torch.tensor(slot),
        }
        args |= nest(kind, intake)

    after = {name: count.round() for name, count in ask("admit", args | as_terms(whole)).items()}
    return Admission(
        terms=as_terms(whole | {"revision": after["revision"]}),
        sizes=after,
        waiting=int(after["waiting"]),
        left_out=int(after["left_out"]),
        unlabelled_kept_back=int(after["unlabelled_kept_back"]),
        held_out_waiting={split: int(after[f"{split}/waiting"]) for split in HELD_OUT},
        held_out_left_out={split: int(after[f"{split}/left_out"]) for split in HELD_OUT},
    )


def _has_enough_unlabelled(counts: Sums) -> bool:
    """Returns whether the new unlabelled images are ten groups, and as many as the features."""
    width = (counts["width"] / counts["sites"]).round()
    groups, images = (counts[f"{UNLABELLED}/new_{name}"].round() for name in ("groups", "images"))
    return bool(groups >= MIN_GROUPS and images >= width)


def _held_out_changes(ask: Ask, counts: Sums, whole_terms: Sums) -> Sums:
    """Returns, for each held-out split, which changes join and which slots have corrections.

    Only corrections within whole intakes count. The first census could not know which are whole, so
    if any corrections would join, the sites count again with `whole_terms`.
    """

    def joins(counts: Sums, split: str) -> Tensor:
        return counts[f"{split}/touched"].round() >= MIN_GROUPS

    if any(joins(counts, split)[[FILLED, CORRECTED]].any() for split in HELD_OUT):
        counts = ask("census", whole_terms)
    args = {f"{split}/joins": joins(counts, split) for split in HELD_OUT}
    return args | {f"{split}/changed": counts[f"{split}/changed"] > 0.5 for split in HELD_OUT}


def _column_statistics(task: Task, ask: Ask, joins: Tensor) -> Sums:
    """Returns the `means` of the new and filled columns, and the `scales` of the numbers' jitter.

    Both have the shape of `joins`. They stay 0 for classes, and for corrections, whose intake has a
    mean and a scale already.
    """
    means, scales = torch.zeros(2, *joins.shape, dtype=torch.float64)
    new_or_filled = [NEW, FILLED]
    if task.outputs.targets and joins[new_or_filled].any():
        counts, totals = ask("column_totals", {"joins": joins})["totals"].unbind(dim=1)
        means[new_or_filled] = totals / counts.clamp(min=1)
        if any(task.outputs.numbers):
            deviations = ask("column_deviations", {"joins": joins, "means": means})["deviations"]
            scales[new_or_filled] = jitter_scales(deviations)
    return {"means": means, "scales": scales}


def _is_whole(shares: Tensor) -> Tensor:
    """Returns whether the sites' shares of each slot's intake add up to all of it."""
    return (shares - 1).abs() < _SHARE_TOLERANCE


def _is_unfinished(counts: Sums) -> Tensor:
    """Returns whether each slot has part of an intake, over which no site has ever sent a sum."""
    return (counts["share"] > 0) & ~_is_whole(counts["share"]) & (counts["released"] < 0.5)


def _free_slot(counts: Sums) -> int:
    """Returns a slot that no present site uses, at random, as absent sites may use any."""
    is_free = (counts["share"] == 0) & (counts["released"] == 0)
    if not is_free.any():
        raise UsageError("the sites' ledgers are full: move each site's ledgers folder away")
    return secrets.choice(is_free.nonzero()[:, 0].tolist())
