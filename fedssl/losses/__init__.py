"""Self-supervised losses as pure functions of tensors, which need no model and no Trainer.

A view is an augmented copy of an image, and its projection is the projection head's output for it.
Each loss takes unnormalised projections, works in float32 whatever their precision or the autocast
state, and returns a scalar. The docstrings share these words:

- N is the number of images, V the number of views of each, and D the width of a projection.
- `z1` and `z2` are the N x D projections of each image's first and second view.
- `mask` is a boolean matrix that is true where the column may serve as a negative of the row.
- `anchors` is N booleans that choose the images over which the mean is taken.
"""

from fedssl.losses.infonce import info_nce, many_view_info_nce, nt_xent
from fedssl.losses.kernels import kernel_infonce
from fedssl.losses.labels import label_cross_entropy, same_label
from fedssl.losses.predictive import byol, many_view_simsiam, simsiam
from fedssl.losses.redundancy import vicreg
from fedssl.losses.spectral import spectral
from fedssl.losses.verification import user_verification

__all__ = [
    "byol",
    "info_nce",
    "kernel_infonce",
    "label_cross_entropy",
    "many_view_info_nce",
    "many_view_simsiam",
    "nt_xent",
    "same_label",
    "simsiam",
    "spectral",
    "user_verification",
    "vicreg",
]
