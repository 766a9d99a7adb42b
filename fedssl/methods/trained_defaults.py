"""Gentler defaults for a method whose encoder is already trained. The usual ones would wreck it."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar, cast

from fedssl.models import published
from fedssl.models.encoders import patch_size
from fedssl.models.origin import Origin

Constructor = TypeVar("Constructor", bound=Callable[..., None])

_CNN_RATE, _VIT_RATE, _HEAD_RATE = 1e-4, 1e-5, 1e-3


def with_trained_defaults(constructor: Constructor) -> Constructor:
    """Wraps the constructor of `Method`, to give those defaults to arguments that were left out.

    They are also noted in `made_with`, so that the run's stored config has them.
    """

    @functools.wraps(constructor)
    def construct(self: Any, **given: Any) -> None:
        filled = _defaults_for(given)
        self.made_with |= filled
        constructor(self, **given | filled)

    return cast(Constructor, construct)


def _defaults_for(given: dict[str, Any]) -> dict[str, Any]:
    """Returns the defaults for the arguments that are not given, or none for a random encoder."""
    origin = Origin.of(given.get("encoder", "resnet18"), weights=given.get("encoder_weights"))
    pretrained = given.get("pretrained", published.names_weights(origin.name))
    origin = replace(origin, pretrained=pretrained)
    if not origin.is_trained:
        return {}
    origin.check()
    defaults: dict[str, Any] = {
        "pretrained": pretrained,
        "frozen_statistics": True,
        "head_warmup": 1,
    }
    # A learning rate suits only one optimiser, so a user who gives `lr` keeps the usual sgd.
    if "lr" not in given:
        rate = _VIT_RATE if patch_size(origin.architecture) > 1 else _CNN_RATE
        optimizer = given.get("optimizer", "sgd" if given.get("momentum") else "adamw")
        if optimizer in ("adam", "adamw"):
            defaults |= {"optimizer": optimizer, "lr": rate, "head_lr": _HEAD_RATE}
        elif optimizer == "sgd":
            defaults |= {"lr": 10 * rate, "head_lr": 0.1}
    return {argument: value for argument, value in defaults.items() if argument not in given}
