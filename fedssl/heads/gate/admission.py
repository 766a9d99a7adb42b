"""The server's half of the gate: it adds up the sites' counts, and tells them what may join."""

import secrets
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fedssl.errors import UsageError
from fedssl.heads.gate.gate import HELD_OUT, KINDS, LABELS, UNLABELLED
from fedssl.heads.gate.rules import CORRECTED, FILLED, MIN_GROUPS, NEW, jitter_scales
from fedssl.heads.sums import Ask, Sums
from fedssl.heads.task import Task
from fedssl.site.messages import nest, unnest

_ROUNDING = 1e-7  # more than masks make of a sum of shares, and less than one image's share


class Admission(NamedTuple):
    """What came of it.

    Attributes:
        terms: What every later question must tell the sites.
        sizes: How many images and groups are in each split's sums.
        waiting: How many images have a label that is not in the sums yet.
        left_out: How many labelled images are of intakes that are not whole.
        unlabelled_kept_back: How many images cannot be guessed at, for either reason.
        held_out_waiting: For each held-out split, how many images have a label that is not scored
            yet.
        held_out_left_out: For each, how many images are of intakes that are not whole.
    """

    terms: Sums
    sizes: Sums
    waiting: int
    left_out: int
    unlabelled_kept_back: int
    held_out_waiting: dict[str, int]
    held_out_left_out: dict[str, int]


def admit(task: Task, ask: Ask, counts: Sums, as_terms: Callable[[Sums], Sums]) -> Admission:
    """Has the sites take in each kind of change that touches enough groups.

    Args:
        counts: The sum of the sites' answers to the census.
        as_terms: Gives tensors the names under which sites expect a question's terms.
    """
    # An admission that lost a site midway has left an intake that no sum was ever over.
    unfinished = {kind: _is_unfinished(unnest(kind, counts)) for kind in KINDS}
    if any(slots.any() for slots in unfinished.values()):
        counts = ask("dissolve", {f"{kind}/slots": slots for kind, slots in unfinished.items()})
    joins = counts["groups"].round() >= MIN_GROUPS
    given = {"joins": joins, "changed": counts[f"{LABELS}/changed"] > 0.5}
    given |= _sizes_of_columns(task, ask, joins)
    whole = {f"{kind}/whole": _is_whole(counts[f"{kind}/share"]) for kind in KINDS}
    for split in HELD_OUT:  # a few deleted labels are still scored, and more end their intake
        whole[f"{split}/whole"] &= counts[f"{split}/emptied"].round() < MIN_GROUPS
    given |= _held_out_changes(ask, counts, as_terms(whole))
    has_enough = {split: given[f"{split}/joins"][NEW].any() for split in HELD_OUT} | {
        LABELS: joins[NEW].any(),
        UNLABELLED: counts[f"{UNLABELLED}/new_groups"].round() >= MIN_GROUPS
        and counts[f"{UNLABELLED}/new_images"].round()
        >= (counts["width"] / counts["sites"]).round(),
    }
    for kind in KINDS:
        own = unnest(kind, counts)
        if has_enough[kind]:
            whole[f"{kind}/whole"][slot := _free_slot(own)] = True
            sizes = {"images": own["new_images"].round(), "groups": own["new_groups"].round()}
            given |= nest(kind, sizes | {"slot": torch.tensor(slot)})
    found = {name: t.round() for name, t in ask("admit", given | as_terms(whole)).items()}
    waiting, left_out, unlabelled = (
        int(found[name]) for name in ("waiting", "left_out", "unlabelled_kept_back")
    )
    held_out = (
        {split: int(found[f"{split}/{name}"]) for split in HELD_OUT}
        for name in ("waiting", "left_out")
    )
    terms = as_terms(whole | {"revision": found["revision"]})
    return Admission(terms, found, waiting, left_out, unlabelled, *held_out)


def _held_out_changes(ask: Ask, counts: Sums, whole: Sums) -> Sums:
    """Returns which columns of each held-out split join, and which intakes have corrections.

    Args:
        whole: The terms that tell which intakes are whole. Only corrections in those count.
    """

    def joins(split: str) -> Tensor:
        return counts[f"{split}/touched"].round() >= MIN_GROUPS

    if any(joins(split)[[FILLED, CORRECTED]].any() for split in HELD_OUT):
        counts = ask("census", whole)
    given = {f"{split}/joins": joins(split) for split in HELD_OUT}
    return given | {f"{split}/changed": counts[f"{split}/changed"] > 0.5 for split in HELD_OUT}


def _sizes_of_columns(task: Task, ask: Ask, joins: Tensor) -> Sums:
    """Returns the mean of each column that joins, and the size of a number's jitter."""
    means, scales = torch.zeros(2, *joins.shape, dtype=torch.float64)
    if task.outputs.targets and joins[:CORRECTED].any():
        counts, totals = ask("column_totals", {"joins": joins})["totals"].unbind(dim=1)
        means[:CORRECTED] = totals / counts.clamp(min=1)
        if any(task.outputs.numbers):
            found = ask("column_deviations", {"joins": joins, "means": means})
            scales[:CORRECTED] = jitter_scales(found["deviations"])
    return {"means": means, "scales": scales}


def _is_whole(shares: Tensor) -> Tensor:
    return (shares - 1).abs() < _ROUNDING


def _is_unfinished(counts: Sums) -> Tensor:
    return (counts["share"] > 0) & ~_is_whole(counts["share"]) & (counts["released"] < 0.5)


def _free_slot(counts: Sums) -> int:
    """It is drawn at random, as sites that are absent may have taken any."""
    if not (free := ((counts["share"] == 0) & (counts["released"] == 0)).nonzero()[:, 0].tolist()):
        raise UsageError("the sites' ledgers are full: move each site's ledgers folder away")
    return secrets.choice(free)
