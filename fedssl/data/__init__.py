"""Everything between a user's files and a training step.

`sources` lists the images, `splits.ImageData` holds out splits and decodes them, `partitions`
shares the training set among clients, and `batches` makes the augmented views of each step.
"""

from fedssl.data.batches import Batch, Batches, BatchPlan
from fedssl.data.images import UNLABELLED, DataSpec, ImageSet
from fedssl.data.partitions import Assignment
from fedssl.data.pixels import Pixels
from fedssl.data.splits import ImageData
from fedssl.data.views import Crops, Views

__all__ = [
    "UNLABELLED",
    "Assignment",
    "Batch",
    "BatchPlan",
    "Batches",
    "Crops",
    "DataSpec",
    "ImageData",
    "ImageSet",
    "Pixels",
    "Views",
]
