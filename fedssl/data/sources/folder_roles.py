"""Tells what the folders of a source stand for: classes, patients, masks, or nothing at all.

A file or folder is known by its `Names`, its path below the root. A stem is a file's name in lower
case without its suffix. A container is a folder such as `images`, whose name says nothing more.
An argument `stems` maps each folder to the stems of the image files in it.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import NamedTuple

from fedssl.data.sources.columns import plain_name, words_in
from fedssl.data.sources.listing import Hints, class_key, name_key, split_named_in
from fedssl.data.sources.walking import Names, Tree
from fedssl.runtime.text import listed

# From this many folders or values on, they are taken for groups (such as patients) with no other
# sign.
FEWEST_GROUPS = 5
_TEXTS_OPENED, _BYTES_READ = 9, 200

_CONTAINER = re.compile(
    r"(jpeg|png|all|raw)?(images?|imgs?|pics|pictures|photos|frames|scans|files|data(set)?|dicom)"
    r"(tr|ts)?|jpe?g|png|rgb|raw|originals?|inputs?|leftimg8bit"
)
_MASK_WORDS = {
    *("mask", "masks", "seg", "segs", "segmentation", "segmentations", "gt", "truth"),
    *("groundtruth", "label", "labels", "annotation", "annotations", "ann", "annot", "trimaps"),
}
_MASK_FILE = re.compile(r"(.+?)[-_. ](mask|seg|segmentation|gt|label)([-_ ]?\d{1,2})?")
# Within a folder of masks, more of a name may be taken off to find its image's.
_IN_MASK_FOLDER = re.compile(
    r"(?:(?:mask|seg|label|gt)[-_. ])?(.+?)"
    r"(?:[-_. ](?:(?:masks?|seg|segmentation|gt|labels?|anno?|annotation)(?:[-_ ]?\d{1,2})?|l|m))?"
)
_IDENTIFIER = re.compile(
    r"0\d\d+|(p|s|pt|pat|id|sub|subj|mrn)[-_ ]?\d+"
    r"|(patient|subject|participant|person|donor|case|animal|mouse|video|clip|slide)([-_ \d].*)"
)


def is_container(folder: str) -> bool:
    """Whether a folder is named for holding images, as `images` and `JPEGImages` are."""
    return _CONTAINER.fullmatch(plain_name(folder)) is not None


def are_identifiers(names: Collection[str]) -> bool:
    """Whether all of these are named as patients are, such as 001, P7 or patient_b."""
    return bool(names) and all(_IDENTIFIER.fullmatch(name_key(name)) for name in names)


def are_classes(images: Sequence[tuple[str, str | None]], is_label_column: bool) -> bool:
    """Returns True if the top folders name classes, and False if patients, batches or the like.

    Args:
        images: For each image, its top folder and its value in a table's column, or None.
        is_label_column: Whether that column is the table's label column.
    """
    folders = {folder for folder, _ in images}
    in_table = [(class_key(folder), class_key(label)) for folder, label in images if label]
    pairs = set(in_table)
    covered_folders = {folder for folder, _ in pairs}
    labels = {label for _, label in pairs}
    agreeing = sum(folder == label for folder, label in in_table)
    if in_table and 2 * agreeing >= len(in_table):
        return True
    if are_identifiers(folders) or all(map(is_container, folders)):
        return False
    if len(pairs) == len(covered_folders) == len(labels):  # the table only renames the folders
        return True
    # A table of corrections also disagrees with the folders, but it is short.
    covers_most = 2 * len(in_table) > len(images)
    has_other_names = covered_folders.isdisjoint(labels)
    if len(covered_folders) < FEWEST_GROUPS:
        return not (covers_most and is_label_column and has_other_names)
    are_numbered = all(map(str.isdecimal, covered_folders)) and len(folders) > 10 * len(labels)
    return not (covers_most or are_numbered or (len(labels) > 1 and has_other_names))


class ImagesAndMasks(NamedTuple):
    """A tree's images, apart from their masks.

    Attributes:
        images: The images that are no masks.
        masks: The masks of each image that has any.
        unpaired: The masks that have no image.
        is_for_masks: Whether the masks are the only labels, with no class folders or table.
    """

    images: list[Names]
    masks: dict[Names, list[Names]]
    unpaired: list[Names]
    is_for_masks: bool


def separate_masks(tree: Tree, has_labels: bool, hints: Hints) -> ImagesAndMasks:
    """Sorts a tree's image files into images and segmentation masks, and pairs them.

    A mask lies in a folder such as `masks` beside one such as `images`, or beside its image with a
    name such as `7_mask.png`. YOLO's layout of bounding boxes is refused, unless a table or
    masks give the labels.

    Args:
        tree: The files below the source's root. A note about the masks is added to it.
        has_labels: Whether the labels come from a table, and not from the folders' names.
        hints: The user's options for reading the source.
    """
    stems: dict[Names, set[str]] = defaultdict(set)
    files_by_stem: dict[tuple[Names, str], list[Names]] = defaultdict(list)
    for names in tree.images:
        stems[names[:-1]].add(_stem(names[-1]))
        files_by_stem[names[:-1], _stem(names[-1])].append(names)
    image_folder_of, is_for_masks = _pair_folders(tree, stems, has_labels, hints)
    # Everything below one of these is a mask, even where it has no image.
    mask_roots = {
        masks[: len(_common_prefix(masks, images)) + 1] for masks, images in image_folder_of.items()
    }
    mask_roots |= {folder[:-1] for folder in stems if _is_truth_of_defects(folder, stems)}
    mixed_folders = {names[:-1] for names in tree.images if _lies_beside_its_image(names, stems)}

    def images_of(folder: Names, stem: str) -> list[Names] | None:
        """Returns the images that a mask belongs to, or None if the file is no mask."""
        if any(folder[:depth] in mask_roots for depth in range(1, len(folder) + 1)):
            image_folder = image_folder_of.get(folder, ("",))
            options = (files_by_stem.get((image_folder, each)) for each in _image_stems_for(stem))
            return next(filter(None, options), [])
        if folder in mixed_folders and _without_mask_suffix(stem) != stem:
            return files_by_stem[folder, _without_mask_suffix(stem)]
        return None

    result = ImagesAndMasks([], defaultdict(list), [], is_for_masks)
    for names in tree.images:
        images = images_of(names[:-1], _stem(names[-1]))
        if images is None:
            result.images.append(names)
        elif not images:
            result.unpaired.append(names)
        for image in images or ():
            result.masks[image].append(names)
    if not has_labels and not is_for_masks:
        _refuse_boxes(tree, stems, hints)
    if masks := sorted(set(tree.images) - set(result.images)):
        shown = listed(["/".join(names) for names in masks])
        tree.notes.append(f"{len(masks)} masks are left out: {shown}. --task masks learns them.")
    return result


def _pair_folders(
    tree: Tree, stems: dict[Names, set[str]], has_labels: bool, hints: Hints
) -> tuple[dict[Names, Names], bool]:
    """Returns the folder of images for each folder of masks, and `is_for_masks`.

    `is_for_masks` says that the masks are the only labels: no table gives any, and some pair of
    folders has no class folder above it.
    """
    image_folder_of: dict[Names, Names] = {}
    is_for_masks = False
    for masks, images in _mask_folders(stems, stems):
        above = [name for name in _common_prefix(masks, images) if not split_named_in(name)]
        are_only_labels = not has_labels and len(above) <= (1 if hints.sites else 0)
        if are_only_labels and not hints.rules.finds_masks:
            hints.refuse(f"{tree.root.joinpath(*masks)} holds masks, and is no class: start anew")
        else:
            image_folder_of.setdefault(masks, images)
            is_for_masks |= are_only_labels
    return image_folder_of, is_for_masks


def _is_truth_of_defects(folder: Names, stems: dict[Names, set[str]]) -> bool:
    """Whether `folder` is `ground_truth/X` beside `test/X`, where MVTec AD keeps its masks."""
    return folder[-2:-1] == ("ground_truth",) and (*folder[:-2], "test", folder[-1]) in stems


def _refuse_boxes(tree: Tree, stems: dict[Names, set[str]], hints: Hints) -> None:
    """Refuses YOLO's layout, which has a text file of boxes in `labels` or beside each image."""
    texts: dict[Names, set[str]] = defaultdict(set)
    for names in tree.texts:
        texts[names[:-1]].add(_stem(names[-1]))
    box_folders = _mask_folders(texts, stems)
    if len(stems) == 1:  # in several folders, they may be captions among classes
        box_folders += [
            (beside, beside)
            for beside in stems
            if beside
            and 2 * len(texts[beside] & stems[beside]) > len(stems[beside])
            and not _are_captions(tree, beside)
        ]
    for folder, images in box_folders[:1]:
        hints.refuse(
            f"{tree.root.joinpath(*folder)} holds a text file for each image, as YOLO's boxes do, "
            f"and detection is not supported: give {tree.root.joinpath(*images)} as --data.source "
            "to train without labels"
        )


def _are_captions(tree: Tree, folder: Names) -> bool:
    """Whether the folder's first text files hold words, where YOLO's hold only numbers."""
    starts = []
    for names in [names for names in tree.texts if names[:-1] == folder][:_TEXTS_OPENED]:
        with suppress(OSError), tree.root.joinpath(*names).open("rb") as file:
            starts.append(file.read(_BYTES_READ))
    return 2 * sum(not re.fullmatch(rb"[-+.e\d\s]*", start) for start in starts) > len(starts)


def _mask_folders(
    candidates: dict[Names, set[str]], stems: dict[Names, set[str]]
) -> list[tuple[Names, Names]]:
    """Returns each folder that is named for masks, with the folder of images that it mirrors.

    Args:
        candidates: The stems in each folder that may hold masks.
        stems: The stems in each folder of images.
    """
    # A folder of images is known by its path with a gap where it has a name such as `images`.
    containers = defaultdict(list)
    for folder in stems:
        for depth, name in enumerate(folder):
            if is_container(name) or name.lower().endswith(("image", "images")):
                containers[folder[:depth], folder[depth + 1 :]].append(folder)
    pairs = [
        (folder, images)
        for folder, mask_stems in candidates.items()
        for depth, name in enumerate(folder)
        if _MASK_WORDS & set(words_in(name))
        for images in containers.get((folder[:depth], folder[depth + 1 :]), [])
        if images != folder
        and (name.lower() == "masks" or _mostly_match(mask_stems, stems[images]))
    ]
    # The largest makes the best example.
    return sorted(pairs, key=lambda pair: -len(stems[pair[1]]))


def _mostly_match(masks: set[str], images: set[str]) -> bool:
    """Whether more than half of the stems in `masks` have their image's stem in `images`."""
    return 2 * sum(not images.isdisjoint(_image_stems_for(stem)) for stem in masks) > len(masks)


def _image_stems_for(stem: str) -> list[str]:
    """Returns the stems that the image of a mask in a folder of masks may have, likeliest first."""
    bare = match[1] if (match := _IN_MASK_FOLDER.fullmatch(stem)) else stem
    return [
        stem,
        _without_mask_suffix(stem),
        bare,
        f"{bare}_0000",
        f"{bare}_image",
        f"image_{bare}",
    ]


def _lies_beside_its_image(names: Names, stems: dict[Names, set[str]]) -> bool:
    """Whether this file is a mask such as `7_mask.png`, with an image `7` in the same folder."""
    stem = _stem(names[-1])
    return (image := _without_mask_suffix(stem)) != stem and image in stems[names[:-1]]


def _without_mask_suffix(stem: str) -> str:
    """Returns `7` for `7_mask`."""
    return match[1] if (match := _MASK_FILE.fullmatch(stem)) else stem


def _common_prefix(first: Names, second: Names) -> Names:
    """Returns the folders that two different paths of one depth start with."""
    return first[: next(k for k, (a, b) in enumerate(zip(first, second, strict=True)) if a != b)]


def _stem(name: str) -> str:
    return name.lower().removesuffix(".gz").rpartition(".")[0] or name
