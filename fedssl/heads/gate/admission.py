"""The server's side of the gate: it decides which new or changed labels the sites may use.

The *gate* is each site's privacy filter. It lets a change into the sums only once that change
touches ten *groups* (patients, slides or scenes). No site can know by itself whether all sites
together reach ten, so the server adds up their counts. These terms recur:

- An *intake* is a set of images that *joined*, or were admitted to, the sums together. It can span
  sites, and is *whole* while all of its images are present. Only whole intakes are used.
- A *ledger* is a site's record of its intakes. There is one of each of the `LEDGER_KINDS`.
- A *slot* is an intake's index in the vectors of counts that the sites add up.
- The *census* is the query that asks for those counts. `Gate.answer` answers it, and the other
  queries that are sent here.
- *Terms* are tensors that the server sends with every later query, so that all sums are over the
  same images.
- A label can change in three ways: its image is `NEW`, its column is `FILLED` for the first time,
  or its value is `CORRECTED`.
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
    """What the gates admitted and withheld, summed over all sites.

    Attributes:
        terms: The tensors to send with every later query: a mask of the whole intakes for each kind
            of ledger, and a `revision` counter that grows when any ledger changes.
        sizes: How many images and groups each split's sums are over.
        waiting: How many training images have a new or changed label that has not joined yet.
        left_out: How many labelled images cannot be used because their intake is not whole.
        unlabelled_kept_back: How many unlabelled images are waiting to join, or are in an intake
            that is not whole.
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
        ask: Sends a named query to all sites, and returns the sum of their answers.
        counts: The sum of the sites' answers to the census.
        as_terms: Adds the prefix to a dictionary's keys by which the sites recognise terms.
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
    """Returns whether the new unlabelled images may form an intake.

    They must span at least `MIN_GROUPS` groups, and number at least the feature dimension.
    """
    width = (counts["width"] / counts["sites"]).round()
    groups, images = (counts[f"{UNLABELLED}/new_{name}"].round() for name in ("groups", "images"))
    return bool(groups >= MIN_GROUPS and images >= width)


def _held_out_changes(ask: Ask, counts: Sums, whole_terms: Sums) -> Sums:
    """Returns the arguments of the `admit` query for the validation and test splits.

    `SPLIT/joins` says, for each kind of change and column of labels, whether it touches enough
    groups. `SPLIT/changed` says, for each slot, whether its intake has changed labels.

    Only corrections within whole intakes count. The first census could not know which are whole. So
    if any corrections would join, the sites count again with `whole_terms`, which tell them.
    """

    def joins(counts: Sums, split: str) -> Tensor:
        return counts[f"{split}/touched"].round() >= MIN_GROUPS

    if any(joins(counts, split)[[FILLED, CORRECTED]].any() for split in HELD_OUT):
        counts = ask("census", whole_terms)
    args = {f"{split}/joins": joins(counts, split) for split in HELD_OUT}
    return args | {f"{split}/changed": counts[f"{split}/changed"] > 0.5 for split in HELD_OUT}


def _column_statistics(task: Task, ask: Ask, joins: Tensor) -> Sums:
    """Returns the `means` and the noise `scales` of the label columns that are about to join.

    `joins` is 3 x columns, and says for each kind of change and each column whether it is admitted.
    Both results have that shape. They stay 0 for classes, and for corrections, whose intake has a
    mean and a scale already. The scales are computed only if some column is a regression target.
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
    """Returns, for each slot, whether all images of its intake are present.

    `shares` is the fraction of each slot's intake that the sites hold between them.
    """
    return (shares - 1).abs() < _SHARE_TOLERANCE


def _is_unfinished(counts: Sums) -> Tensor:
    """Returns, for each slot, whether its intake is incomplete and has never been in a sum.

    `counts` is the census of one kind of ledger. For each slot, `share` is the fraction of the
    intake that is present, and `released` is above 0 if a site has sent a sum over it.
    """
    return (counts["share"] > 0) & ~_is_whole(counts["share"]) & (counts["released"] < 0.5)


def _free_slot(counts: Sums) -> int:
    """Returns an unused slot for a new intake, given the census of one kind of ledger.

    The choice is random, which makes a clash with a slot of an absent site unlikely.
    """
    is_free = (counts["share"] == 0) & (counts["released"] == 0)
    if not is_free.any():
        raise UsageError("the sites' ledgers are full: move each site's ledgers folder away")
    return secrets.choice(is_free.nonzero()[:, 0].tolist())
