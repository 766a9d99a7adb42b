"""Which options make one run's result differ from another's. It needs no class of the run."""

from collections.abc import Callable, Mapping
from typing import Any

Values = Mapping[str, Any]

# A resumed run may change these, and yet they are part of what its result means.
CHANGEABLE_WITH_EFFECT = frozenset(["rounds", "image_budget", "drop_nonfinite"])

_MATTERS_IF: dict[str, Callable[[Values], object]] = {
    "method.lars_trust": lambda values: values.get("optimizer") == "lars",
    "method.user_vectors": lambda values: values.get("method.user_verification"),
    "method.user_temperature": lambda values: values.get("method.user_verification"),
    "data.size_multiple": lambda values: False,  # data.image_size shows what it did
    "views.growth": lambda values: values.get("views.first_scale", 1) != 1,
    "fault": lambda values: values.get("faulty"),
    "fault_scale": lambda values: values.get("faulty") and values.get("fault") != "nonfinite",
    # These follow from the others.
    "rounds": lambda values: not values.get("image_budget"),
    "clients_per_round": lambda values: not values.get("participation"),
}


def with_effect(values: Values) -> dict[str, Any]:
    """Without the options that do nothing here."""
    return {flag: v for flag, v in values.items() if _MATTERS_IF.get(flag, bool)(values)}
