"""Image sources, partitions among clients, and batches of views."""

from fedssl.data.batches import Batch, Batches, BatchPlan
from fedssl.data.images import UNLABELLED, DataSpec, ImageSet
from fedssl.data.partitions import (
    IID,
    Assignment,
    ClassDirichlet,
    CovariateShift,
    JointShift,
    KClasses,
    LabelSkew,
    Natural,
    Partition,
    QuantitySkew,
    Shards,
)
from fedssl.data.pixels import MappedPixels, Pixels
from fedssl.data.splits import ImageData
from fedssl.data.views import Crops, Views

__all__ = [
    "IID",
    "UNLABELLED",
    "Assignment",
    "Batch",
    "BatchPlan",
    "Batches",
    "ClassDirichlet",
    "CovariateShift",
    "Crops",
    "DataSpec",
    "ImageData",
    "ImageSet",
    "JointShift",
    "KClasses",
    "LabelSkew",
    "MappedPixels",
    "Natural",
    "Partition",
    "Pixels",
    "QuantitySkew",
    "Shards",
    "Views",
]
