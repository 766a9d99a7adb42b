"""What sets the files of older encoders and classifiers apart.

| Classifier format | What it lacks |
|---|---|
| 1 | Everything but the weight and the bias of its head. |
| 2 | The shift from balanced logits to probabilities. |

Those tensors are optional in a `Classifier`, and so is a file's checksum, which the first files
lack. So they load as they are.
"""

from collections.abc import Mapping
from typing import Any

CLASSIFIER_VERSION = 3


def upgrade_reading(reading: Mapping[str, Any]) -> dict[str, Any]:
    """Returns an encoder's stored options for reading images, with `fit` "crop" if it is absent."""
    return {"fit": "crop", **reading}
