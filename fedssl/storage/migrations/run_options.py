"""Brings the options in an older run's `config.yaml` or checkpoint up to today's format.

| Format | What sets its runs apart from those of the next |
|---|---|
| 1 | Some options had other names, and some kept a wrong computation going. |
| 2 | Images of over 8 bits may have been read in another way. |
| 3 | Pooled training took no step of a server. |
| 4 | `--precision auto` meant float32 on a CPU, and label tables were not read by whole columns. |
"""

from collections.abc import Iterator, Mapping
from typing import Any

import yaml

from fedssl.options.layers import Layer, as_layer

FORMAT_VERSION = 5

# Two entries beside an upgraded run's options, which are no flags. The first names the wrong
# computations that it trained with. The second is there if its images may now be read differently.
FAULTS, OLD_READING = "trained_with", "data.old_reading"

Options = dict[str, Any]

_REMOVED = {"data.legacy"} | {
    f"method.{name}" for name in ("whole_patches", "label_norm", "label_share", "fresh_queue")
}
# What the first release did, where a run that does not name the option would now do otherwise.
_FIRST_RUN_DEFAULTS = {"compression": "Uncompressed", "adapter": "Full", "data.fit": "crop"}
_FIRST_METHOD_DEFAULTS = {
    "method.user_vectors": "learned",
    "method.frozen_statistics": False,
    "method.head_warmup": 0,
    "method.head_lr": None,
}
# Every release stored these, and nobody writes all of them by hand.
_IN_EVERY_STORED_CONFIG = {"rank.images", "knn.k", "wandb.entity", "data.proxy", "num_nodes"}


def format_of(stored: Mapping[str, Any]) -> Any:
    """Returns the format version of a run's options. The first format did not name itself."""
    return stored.get("format_version", 1)


def upgrade_options(stored: Mapping[str, Any]) -> Options:
    """Returns a run's options in today's format, so that they say what the run did.

    Args:
        stored: The options by their flags. The values may be typed, or the text of flags.
    """
    version = int(format_of(stored))
    options = {flag: value for flag, value in stored.items() if flag != "format_version"}
    if version < 5 and options.get("precision") == "auto":  # a deployment leaves it to each site
        options["precision"] = "32-true"  # which is what a CPU then took
    options.setdefault("task", "Auto")
    if _equals(options.get("secure_aggregation"), True):
        options.setdefault("secure_bits", 32)
    if version < 4 and _equals(options.get("centralized"), True):
        options = {flag: v for flag, v in options.items() if not flag.startswith("server.")}
        options["server"] = "FedAvg"
    if version < 3:
        options[OLD_READING] = True
    return _upgrade_first_format(options) if version == 1 else options


def upgrade_for_training(stored: Mapping[str, Any]) -> Options:
    """Returns `upgrade_options`, with the corrections that a run needs in order to train on.

    A ViT of the first format gets an image size that its patches fill, and an unset range of pixel
    values is left to be found from the images.
    """
    from fedssl.models.encoders import patch_size
    from fedssl.models.origin import Origin
    from fedssl.models.published import hub_name

    options = upgrade_options(stored)
    has_whole_patches = _equals(stored.get("method.whole_patches"), True)
    if int(format_of(stored)) == 1 and "encoder" in options and not has_whole_patches:
        # A ViT missed the edge of each image, and now gets a size that its patches fill.
        size, origin = int(options["data.image_size"]), Origin(hub_name(options["encoder"]))
        if rest := size % patch_size(origin.architecture, size):
            options["data.image_size"] = size - rest
    if OLD_READING in options and _equals(options.get("data.range"), None):
        options.pop("data.range", None)  # it is now found from the images
    return options


def is_stored(layer: Layer) -> bool:
    """Returns whether one file's flags are those of a run's `config.yaml`, which has them all."""
    return layer.keys() >= _IN_EVERY_STORED_CONFIG


def upgrade_layer(layer: Layer, for_training: bool = False) -> Layer:
    """Returns a run's `config.yaml` as today's flags, and any other layer as it is.

    Args:
        layer: The flags of a file.
        for_training: Whether the run is to go on; see `upgrade_for_training`.
    """
    if not is_stored(layer):
        return layer
    options = upgrade_for_training(layer) if for_training else upgrade_options(layer)
    return as_layer({f: value for f, value in options.items() if f not in (FAULTS, OLD_READING)})


def _upgrade_first_format(options: Options) -> Options:
    if "method.gradient_clip" in options:
        options["gradient_clip"] = options.pop("method.gradient_clip")
    # A user's method may not take the options of the base. Only the second release has "legacy".
    has_base_options = {"encoder", "warmup", "method.label_contrast"} <= options.keys()
    if has_base_options and "data.legacy" not in options:
        options = _FIRST_METHOD_DEFAULTS | options
    if _equals(options.get("method.lars_trust"), None):
        options.pop("method.lars_trust", None)
        if options.get("optimizer") == "lars" and _equals(options.get("weight_decay"), 0):
            options["optimizer"] = "sgd"  # which is what it did
    if faults := " and ".join(_wrong_computations(options)):
        options[FAULTS] = faults
    return _FIRST_RUN_DEFAULTS | {flag: v for flag, v in options.items() if flag not in _REMOVED}


def _wrong_computations(options: Options) -> Iterator[str]:
    """Yields, in words, each mistake that a run of the first format trained with."""

    def lacks_fix(name: str) -> bool:
        return not _equals(options.get(f"method.{name}"), True)

    if not _equals(options.get("data.label_fraction", 0), 0):
        if lacks_fix("label_norm") and not _equals(options.get("method.label_weight", 0), 0):
            yield "a label head that overshoots"
        if lacks_fix("label_share") and not _equals(options.get("method.label_contrast", 0), 0):
            yield "a few labels outweighing their batch"
    if "method.queue_size" in options and lacks_fix("fresh_queue"):
        yield "a queue of random keys"


def _equals(value: object, wanted: object) -> bool:
    """Returns whether a value, which may still be the text of a flag, is the wanted one."""
    return (yaml.safe_load(value) if isinstance(value, str) else value) == wanted
