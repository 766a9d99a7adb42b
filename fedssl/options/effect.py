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
    "method.user_images": lambda values: (
        values.get("method.user_verification") and values.get("method.user_vectors") == "cohort"
    ),
    "method.head_lr": lambda values: values.get("method.head_warmup"),
    "secure_threshold": lambda values: values.get("secure_aggregation"),
    "data.keep_by": lambda values: values.get("data.keep", 1) != 1,
    "data.labels_by": lambda values: values.get("data.label_fraction"),
    "fault": lambda values: values.get("faulty"),
    "fault_scale": lambda values: values.get("faulty") and values.get("fault") != "nonfinite",
    # These follow from the others.
    "rounds": lambda values: not values.get("image_budget"),
    "clients_per_round": lambda values: not values.get("participation"),
}
# The flag that gives each of these its effect.
SWITCHES = {
    **{f"method.user_{name}": "method.user_verification" for name in ("vectors", "temperature")},
    **{"method.user_images": "method.user_vectors", "method.lars_trust": "optimizer"},
    **{"method.head_lr": "method.head_warmup", "views.growth": "views.first_scale"},
    **{"fault": "faulty", "fault_scale": "faulty", "secure_threshold": "secure_aggregation"},
    **{"data.keep_by": "data.keep", "data.labels_by": "data.label_fraction"},
}


def with_effect(values: Values) -> dict[str, Any]:
    """Without the options that do nothing here."""
    return {flag: v for flag, v in values.items() if _MATTERS_IF.get(flag, bool)(values)}
