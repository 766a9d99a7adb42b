"""A site's side of the gate, which decides which images and labels are in the site's sums.

Before a fit, the site reports its changes to the server's `admit`, and admits those that touch
enough groups. During the fit, it lets only admitted images of whole intakes into a sum, with the
labels that they were admitted with. `fedssl.heads.gate` gives the reasons. These terms recur:

- A *group* is the images of one patient, slide or scene.
- An *intake* is a batch of images that *joins* the sums together. It is *whole* while all of them
  are present. One that spans sites has a *slot*, its position in the vectors that they add up.
- A *ledger* records what a site has admitted. There are four kinds: `labels`, `unlabelled`, `val`
  and `test`.
- A *cell* is one image's value in one column of labels. `rules.py` defines the three kinds of
  change to a cell: `NEW`, `FILLED` and `CORRECTED`.
- *Jitter* is secret noise on the targets.
"""

import hashlib
import math
from collections import Counter
from typing import NamedTuple

import torch
from torch import Tensor

from fedssl.data.sources.listing import class_key
from fedssl.heads.examples import Examples, equal_group_weights
from fedssl.heads.gate.jitter import jitter
from fedssl.heads.gate.ledger import OWN_SLOT, Ledgers
from fedssl.heads.gate.register import ChangedCells, ColumnDecision, Register
from fedssl.heads.gate.rules import (
    CORRECTED,
    FILLED,
    HELD_OUT,
    JITTER_GROUPS,
    LABELS,
    LEDGER_KINDS,
    MIN_GROUPS,
    NEW,
    SLOTS,
    UNLABELLED,
)
from fedssl.heads.gate.target_jitter import OutputName, Step, TargetJitter
from fedssl.heads.queries import BadQuery, check_arguments
from fedssl.heads.settings import Outputs
from fedssl.heads.site_images import MAX_UNLABELLED, SiteImages
from fedssl.heads.sums import Sums
from fedssl.site.messages import nest, unnest

# The queries that only a gate answers. It also adds to the answer to `census`.
GATE_QUERIES = ("dissolve", "column_totals", "column_deviations", "admit")

# The shapes of their arguments. K counts the kinds of change, A the columns and S the slots.
_ARGUMENTS = {"joins": "KA", "means": "KA", "scales": "KA", "changed": "S"}
_ARGUMENTS |= {
    f"{kind}/{name}": shape
    for kind in LEDGER_KINDS
    for name, shape in {"slots": "S", "slot": "", "images": "", "groups": ""}.items()
}
_ARGUMENTS |= {f"{split}/joins": "KA" for split in HELD_OUT}
_ARGUMENTS |= {f"{split}/changed": "S" for split in HELD_OUT}

# A site with this many new groups makes an intake by itself, so that neither it nor the others
# suffer from an absence. With fewer, the jitter of a whole intake would cost too much accuracy.
_OWN_INTAKE_GROUPS = 100
# For labels, it also needs this many groups for each output.
_OWN_INTAKE_GROUPS_PER_OUTPUT = 20
# For unlabelled images, it also needs this many images for each feature.
_OWN_INTAKE_IMAGES_PER_FEATURE = 2


class _Offer(NamedTuple):
    """What a site would like to add to one ledger.

    Attributes:
        new: The indices of the images that are not in the ledger yet.
        changes: The changed cells, indexed by `NEW`, `FILLED` and `CORRECTED`.
        is_own_intake: Whether the new images make an intake without those of other sites.
        emptied: For a held-out split, which of the ledger's cells have lost their value.
    """

    new: Tensor
    changes: list[ChangedCells]
    is_own_intake: bool
    emptied: Tensor | None = None

    @property
    def waiting(self) -> int:
        """The number of images that are new, or have a changed label."""
        is_changed = self.changes[FILLED].is_changed | self.changes[CORRECTED].is_changed
        if self.emptied is not None:
            is_changed |= self.emptied
        return len(self.new) + int(is_changed.any(dim=1).sum())


class Gate:
    """Decides which of a site's images and labels are in its sums, and jitters their targets.

    Args:
        images: The site's images and labels, as they are today.
        outputs: What the head predicts.
        ledgers: Where the site's ledgers are kept.
        site: The name that they are kept under.
        secret: The key from which the jitter is drawn.
        min_sites: The smallest number of sites whose sum the server can see. Secure aggregation
            enforces it, so the site need not take the server's word. Without that it is 1, and the
            site decides everything from its own counts.

    Attributes:
        registers: For each kind of ledger, the comparison of today's images with it.
    """

    def __init__(
        self,
        images: SiteImages,
        outputs: Outputs,
        ledgers: Ledgers,
        site: str,
        secret: bytes,
        min_sites: int,
    ) -> None:
        self.images, self.outputs, self.secret, self.min_sites = images, outputs, secret, min_sites
        indices, groups = images.splits["all"], images.groups
        keys = _make_unique(images.keys(indices))
        is_number = torch.tensor(outputs.numbers or [False])

        def register(kind: str, barred: Tensor = indices[:0]) -> Register:
            columns = () if kind == UNLABELLED else images.columns
            ledger = ledgers.of(site, kind)
            return Register(ledger, indices, keys, groups, columns, is_number, min_sites, barred)

        self.registers = {LABELS: register(LABELS), UNLABELLED: register(UNLABELLED)}
        # A group that this run may fit on is barred from the held-out splits even before it has
        # joined, since the census must find the same intakes whole as the tallies later do. Few
        # validation labels are fitted too, so their groups are barred from the test split.
        may_be_fitted = torch.cat([self._ever_fitted(), images.splits["train"]])
        for split in HELD_OUT:
            is_barred = torch.isin(groups[indices], groups[may_be_fitted])
            self.registers[split] = register(split, indices[is_barred])
            may_be_fitted = torch.cat([may_be_fitted, images.splits[split]])

        # A ledger knows a class by its name, since its number can change between runs.
        codes = [_class_code(name) for name in outputs.classes]
        self._class_codes = torch.tensor(codes, dtype=torch.float64)
        columns = list(images.columns) * (1 if outputs.targets else len(outputs.names))
        self._output_names = [
            OutputName(column, class_key(name))
            for column, name in zip(columns, outputs.names, strict=True)
        ]
        self._emptied_groups = {}
        for split in HELD_OUT:
            corrections = self._held_out_changes(split, new=indices[:0])[CORRECTED]
            self._emptied_groups[split] = self.registers[split].count_emptied(corrections)

    # Before the sums.

    def answer(
        self,
        name: str,
        args: Sums,
        terms: Sums,
        to_fit: Tensor,
        unlabelled: Tensor | None,
        width: int,
    ) -> Sums:
        """Answers the census, or one of `GATE_QUERIES`.

        - `census` counts the groups that each kind of change touches, and the images of each slot.
        - `dissolve` forgets intakes that never became whole, and counts again.
        - `column_totals` and `column_deviations` give the mean and spread of the joining columns.
        - `admit` writes the changes that join to the ledgers, and counts what is still kept back.

        Args:
            name: The query.
            args: Its arguments, from the server's `admit`.
            terms: The tensors that tell a site which of its images to use. They are `Census.terms`,
                without `terms/` in their keys.
            to_fit: The indices of the labelled images that the site would like to fit on.
            unlabelled: The indices of the unlabelled images, if the run uses any.
            width: The number of features.
        """
        check_arguments(args, _ARGUMENTS, {"K": 3, "A": len(self.images.columns), "S": SLOTS})
        if name == "dissolve":
            for kind, register in self.registers.items():
                register.dissolve(args[f"{kind}/slots"])
        offers = {
            LABELS: self._offer_labels(to_fit),
            UNLABELLED: self._offer_unlabelled(unlabelled, width),
            **{split: self._offer_held_out(split, terms) for split in HELD_OUT},
        }
        if name in ("census", "dissolve"):
            return self._census(offers, width)
        if name == "admit":
            self._admit(offers, args, width)
            return self._count_kept_back(to_fit, unlabelled, terms, width)
        return self._column_sums(name, self._pooled_changes(offers[LABELS]), args)

    def min_label_count(self, indices: Tensor) -> int:
        """Returns how many of these images, taken in order, cover a site's share of an intake.

        That share is `MIN_GROUPS / min_sites` groups. A limit on the labels must leave each site at
        least that many, or no intake could ever form.
        """
        wanted_groups, seen = math.ceil(MIN_GROUPS / self.min_sites), set()
        for count, group in enumerate(self.images.groups[indices].tolist(), start=1):
            seen.add(group)
            if len(seen) == wanted_groups:
                return count
        return len(indices)

    # In the sums.

    def admitted(self, split: str, terms: Sums, width: int) -> Tensor:
        """Returns the indices of the images that may be in this split's sums.

        `terms` says which slots' intakes are whole at all sites, and `width` is the number of
        features.
        """
        if split == "train":
            return self.registers[LABELS].admitted(terms.get(f"{LABELS}/whole"))
        if split in HELD_OUT:
            indices = self.registers[split].admitted(terms.get(f"{split}/whole"))
            labels = self.annotations(indices, split)
            has_label = ~labels.isnan().all(dim=1) if self.outputs.targets else labels >= 0
            return indices[has_label]
        # Fewer images than features span a subspace, which could meet the labels' in one image.
        return self.registers[UNLABELLED].admitted(terms.get(f"{UNLABELLED}/whole"), width)

    def never_fitted(self, indices: Tensor) -> Tensor:
        """Returns those of the indices whose group no run has fitted on, so they can be scored."""
        groups = self.images.groups
        return indices[~torch.isin(groups[indices], groups[self._ever_fitted()])]

    def mark_released(self, terms: Sums) -> None:
        """Records that sums over the whole intakes are about to leave the site.

        The query `dissolve` can then no longer remove those intakes from the ledgers.
        """
        for kind, register in self.registers.items():
            register.mark_released(terms.get(f"{kind}/whole"))

    def annotations(self, indices: Tensor, split: str = "train") -> Tensor:
        """Returns the images' labels as admitted, in the form of `SiteImages.annotations`.

        A class or mask that is missing, or that this run does not know, is -1.
        """
        register = self._register_of(split)
        cells = register.ledger.cells_in(register.columns)[register.entries(indices)]
        if self.outputs.targets:
            return cells
        if self.outputs.has_masks:
            return cells[:, 0].nan_to_num(-1).long()
        is_class = cells == self._class_codes
        return is_class.byte().argmax(dim=1).where(is_class.any(dim=1), -1)

    def masks(self, split: str) -> dict[int, bytes]:
        """Returns the admitted segmentation masks by code. Their files may have changed since."""
        return self._register_of(split).ledger.masks

    def held_out_weights(self, indices: Tensor, split: str) -> Tensor:
        """Returns the weights that these images joined with, however they are grouped today."""
        register = self.registers[split]
        return equal_group_weights(register.ledger.group_keys)[register.entries(indices)]

    def add_jitter(
        self, examples: Examples, split: str, step: Step | None, terms: Sums
    ) -> Examples:
        """Returns `train` or `unlabelled` examples with jitter and their admitted weights."""
        register = self._register_of(split)
        noise = TargetJitter(
            examples,
            split,
            register.ledger,
            register.entries(examples.indices),
            self._output_names,
            self.secret,
            revision=int(terms.get("revision", 0)),
        )
        return noise.apply(step, fills_empty_cells=bool(self.outputs.targets))

    def blur_totals(self, totals: Tensor, indices: Tensor, split: str) -> Tensor:
        """Returns `totals`, a sum for each column over these held-out images, with noise added.

        The noise is about as large as two more groups would add. It stays the same for as long as
        the images and their values do.
        """
        register = self.registers[split]
        values, entries = self.annotations(indices, split), register.entries(indices)
        cells = ChangedCells(values, ~values.isnan(), register.ledger.group_keys[entries])
        keys, order = register.ledger.keys[entries].sort()
        contents = (keys.numpy().tobytes() + column.numpy().tobytes() for column in values[order].T)
        purposes = [hashlib.blake2b(content).hexdigest() for content in contents]
        (noise,) = jitter(self.secret, keys.new_zeros(1), keys.new_zeros(1), purposes)
        groups = cells.group_counts().clamp(min=1)
        return (totals * (1 + math.sqrt(JITTER_GROUPS) * noise / groups)).abs()

    def _register_of(self, split: str) -> Register:
        return self.registers[LABELS if split == "train" else split]

    def _ever_fitted(self) -> Tensor:
        """Returns the indices of the images that any run has admitted for fitting."""
        register = self.registers[LABELS]
        return register.indices[register.entries(register.indices) >= 0]

    # What the site would like to add.

    def _current_cells(self, labelled: Tensor) -> Tensor:
        """Returns the images x columns labels of today, for all of the site's images.

        A row is NaN unless its image's index is in `labelled`. A class is given as `_class_code`.
        """
        indices = self.images.splits["all"]
        annotations = self.images.annotations[indices]
        if self.outputs.targets:
            cells = annotations.double()
        elif self.outputs.has_masks:
            cells = annotations.double()[:, None]
        else:
            cells = self._class_codes[annotations, None]
        return cells.where(torch.isin(indices, labelled)[:, None], math.nan)

    def _offer_labels(self, to_fit: Tensor) -> _Offer:
        """Returns the changes to the `labels` ledger, given the indices of the images to fit on."""
        register, splits = self.registers[LABELS], self.images.splits
        # An admitted image that has since moved to a held-out split has not lost its label.
        labelled = torch.cat([to_fit, splits["val"], splits["test"]])
        new = to_fit[register.entries(to_fit) < 0]
        changes = register.changes(new, self._current_cells(labelled))
        needed = max(_OWN_INTAKE_GROUPS_PER_OUTPUT * len(self.outputs.names), _OWN_INTAKE_GROUPS)
        is_large = len(changes[NEW].groups.unique()) >= needed
        return _Offer(new, changes, is_own_intake=self.min_sites == 1 or is_large)

    def _held_out_changes(self, split: str, new: Tensor) -> list[ChangedCells]:
        """Returns the three tables of changed cells for `val` or `test`, given its new images."""
        labelled = torch.cat([self.images.splits[name] for name in HELD_OUT])
        return self.registers[split].changes(new, self._current_cells(labelled))

    def _offer_held_out(self, split: str, terms: Sums) -> _Offer:
        """Returns the changes that the site would like to make to the `val` or `test` ledger."""
        register, is_scored = self.registers[split], _is_scored(split, terms)
        new = self.images.splits[split]
        new = new[~torch.isin(new, register.barred)] if is_scored else new[:0]
        # An image joins one held-out split at most, or their tallies could be subtracted.
        for other in HELD_OUT:
            new = new[self.registers[other].entries(new) < 0]
        changes = self._held_out_changes(split, new)

        # A correction that is in no tally cannot hide another. The first census does not know yet
        # which intakes are whole, and counts them all.
        whole_slots = terms.get(f"{split}/whole", torch.ones(SLOTS))
        is_tallied = register.is_in_whole_intake(whole_slots) & is_scored
        for kind in (FILLED, CORRECTED):
            changes[kind] = changes[kind].only(is_tallied[:, None])
        # A deleted label never joins, as the rest of its intake could be a single patient.
        emptied = changes[CORRECTED].is_emptied
        changes[CORRECTED] = changes[CORRECTED].only(~emptied)

        is_large = len(changes[NEW].groups.unique()) >= _OWN_INTAKE_GROUPS
        return _Offer(new, changes, self.min_sites == 1 or is_large, emptied)

    def _offer_unlabelled(self, unlabelled: Tensor | None, width: int) -> _Offer:
        """Returns which of these unlabelled images are new to their ledger, up to a cap."""
        register = self.registers[UNLABELLED]
        new = register.indices[:0] if unlabelled is None else unlabelled
        new = new[register.entries(new) < 0]
        # Without this cap, each run would add another sample of a large site's images.
        if admitted := int((register.entries(register.indices) >= 0).sum()):
            new = new[: max(MAX_UNLABELLED - admitted, 0)]
        no_cells = torch.zeros(len(register.indices), 0, dtype=torch.float64)
        changes = register.changes(new, no_cells)
        has_groups = len(changes[NEW].groups.unique()) >= _OWN_INTAKE_GROUPS
        is_large = has_groups and len(new) >= _OWN_INTAKE_IMAGES_PER_FEATURE * width
        return _Offer(new, changes, is_own_intake=self.min_sites == 1 or is_large)

    def _pooled_changes(self, offer: _Offer) -> list[ChangedCells]:
        """Returns the offer's three tables of changes, for counting together with other sites'.

        A table has no rows if the site decides on that kind of change from its own counts.
        """
        is_alone = self.min_sites == 1
        decides_alone = {NEW: offer.is_own_intake, FILLED: is_alone, CORRECTED: is_alone}
        return [
            cells.rows(slice(0)) if decides_alone[kind] else cells
            for kind, cells in enumerate(offer.changes)
        ]

    # The answers to the server's `admit`.

    def _census(self, offers: dict[str, _Offer], width: int) -> Sums:
        """Returns the counts from which the server decides what joins, given each ledger's offer.

        - `groups` is 3 x columns: how many groups each kind of change touches in the training
          labels. `val/touched` and `test/touched` are the same for the held-out labels.
        - `val/emptied` and `test/emptied` count, for each slot, the groups that have lost a label.
        - Each kind of ledger has `KIND/new_images`, `KIND/new_groups`, and the vectors of
          `Register.count_by_slot`.
        - `width` is the number of features and `sites` is 1, so their sums give the mean width.
        """

        def touched_groups(kind: str) -> Tensor:
            """Returns how many groups each kind of change touches in each column."""
            return torch.stack([c.group_counts() for c in self._pooled_changes(offers[kind])])

        sums = {"groups": touched_groups(LABELS)}
        sums |= {f"{split}/touched": touched_groups(split) for split in HELD_OUT}
        sums |= {f"{split}/emptied": groups for split, groups in self._emptied_groups.items()}
        for kind, offer in offers.items():
            groups = self._pooled_changes(offer)[NEW].groups
            new = _as_sums({"new_images": len(groups), "new_groups": len(groups.unique())})
            sums |= nest(kind, self.registers[kind].count_by_slot(offer.changes) | new)
        return sums | _as_sums({"width": width, "sites": 1})

    def _column_sums(self, name: str, changes: list[ChangedCells], args: Sums) -> Sums:
        """Answers `column_totals` with `totals`, or `column_deviations` with `deviations`.

        Each stacks the `ChangedCells` method of that name for the new and the filled cells. Only
        columns that join are summed, since another column could hold a single patient's value.
        """
        if not self.outputs.targets:
            raise BadQuery("classes have no sums")
        joining = {kind: changes[kind].only(args["joins"][kind].bool()) for kind in (NEW, FILLED)}
        if name == "column_totals":
            return {"totals": torch.stack([cells.totals() for cells in joining.values()])}
        histograms = [cells.deviations(args["means"][kind]) for kind, cells in joining.items()]
        return {"deviations": torch.stack(histograms)}

    def _admit(self, offers: dict[str, _Offer], args: Sums, width: int) -> None:
        """Writes the corrections and the new intakes that may join to the ledgers."""
        decisions = {kind: self._decisions(kind, offers[kind], args) for kind in offers}
        for kind in (LABELS, *HELD_OUT):
            key = "changed" if kind == LABELS else f"{kind}/changed"
            changed_slots = args.get(key, torch.zeros(SLOTS))
            self.registers[kind].correct(offers[kind].changes, decisions[kind], changed_slots)

        for kind, offer in offers.items():
            register, cells, intake = self.registers[kind], offer.changes[NEW], unnest(kind, args)
            images, groups = len(offer.new), len(cells.groups.unique())
            if offer.is_own_intake:
                decision = ColumnDecision.of(cells)
                is_enough = images >= width if kind == UNLABELLED else decision.joins.any()
                if is_enough and groups >= MIN_GROUPS:
                    register.add_intake(offer.new, cells, decision, OWN_SLOT, images, groups)
            elif images and "slot" in intake:
                if not 0 <= intake["slot"] < SLOTS:
                    raise BadQuery("there is no such slot")
                slot, images, groups = (int(intake[name]) for name in ("slot", "images", "groups"))
                register.add_intake(offer.new, cells, decisions[kind][NEW], slot, images, groups)

        if masks := self.images.masks:
            for kind in (LABELS, *HELD_OUT):
                self.registers[kind].ledger.keep_masks(masks.packed)

    def _decisions(self, kind: str, offer: _Offer, args: Sums) -> list[ColumnDecision]:
        """Returns which columns join one ledger, for each kind of change."""
        if self.min_sites == 1 or kind == UNLABELLED:
            return [ColumnDecision.of(cells) for cells in offer.changes]
        if kind == LABELS:
            rows = zip(args["joins"].bool(), args["means"], args["scales"], strict=True)
            return [ColumnDecision(*row) for row in rows]
        # Held-out labels get no jitter, and so need neither a mean nor a scale.
        joins = args.get(f"{kind}/joins", torch.zeros_like(args["joins"])).bool()
        return [ColumnDecision(row, *torch.zeros(2, len(row))) for row in joins]

    def _count_kept_back(
        self, to_fit: Tensor, unlabelled: Tensor | None, terms: Sums, width: int
    ) -> Sums:
        """Returns how many images are in no sum after `admit`, and the ledgers' `revision`.

        The server builds its `Admission` from these counts. `waiting` counts the labels whose
        change has not joined, and `left_out` the admitted ones whose intake is not whole. `val/`
        and `test/` have the same two, and `unlabelled_kept_back` counts both together.
        """
        registers = self.registers
        unlabelled_count = len(self._offer_unlabelled(unlabelled, width).new)
        if unlabelled is not None:
            whole_slots = terms.get(f"{UNLABELLED}/whole")
            unlabelled_count += registers[UNLABELLED].count_left_out(whole_slots, width)
        counts = {
            "waiting": self._offer_labels(to_fit).waiting,
            "left_out": registers[LABELS].count_left_out(terms.get(f"{LABELS}/whole")),
            "unlabelled_kept_back": unlabelled_count,
            # A change of held-out images must not draw new jitter for the same labels.
            "revision": registers[LABELS].ledger.revision + registers[UNLABELLED].ledger.revision,
        }
        for split in HELD_OUT:
            left_out = registers[split].count_left_out(terms.get(f"{split}/whole"))
            counts[f"{split}/waiting"] = self._offer_held_out(split, terms).waiting
            counts[f"{split}/left_out"] = left_out if _is_scored(split, terms) else 0
        return _as_sums(counts)


def _is_scored(split: str, terms: Sums) -> bool:
    """Returns whether the run holds this split out, rather than fitting on it."""
    return not (split == "val" and terms.get("with_val"))


def _as_sums(counts: dict[str, int]) -> Sums:
    return {name: torch.tensor(count, dtype=torch.float64) for name, count in counts.items()}


def _class_code(name: str) -> int:
    """Returns a 48-bit hash of a class's name, which a float64 cell holds exactly."""
    digest = hashlib.blake2b(ascii(class_key(name)).encode(), digest_size=6).digest()
    return int.from_bytes(digest)


def _make_unique(keys: Tensor) -> Tensor:
    """Returns the images' hashes, changed so that each further copy of an image has its own."""
    copies, unique = Counter[int](), []
    for key in keys.tolist():
        unique.append(key ^ copies[key])
        copies[key] += 1
    return torch.tensor(unique, dtype=torch.int64)
