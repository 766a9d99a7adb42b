"""Partitions: ways to share a training set among simulated clients.

`IID` deals at random, and `Natural` follows the data's own sites. The others give the clients
different classes, different rotations or different numbers of images.
"""

from fedssl.data.partitions.base import IID, Assignment, Natural, Partition
from fedssl.data.partitions.few_classes import KClasses, Shards
from fedssl.data.partitions.shifts import CovariateShift, JointShift, LabelSkew
from fedssl.data.partitions.unequal import ClassDirichlet, QuantitySkew

__all__ = [
    "IID",
    "Assignment",
    "ClassDirichlet",
    "CovariateShift",
    "JointShift",
    "KClasses",
    "LabelSkew",
    "Natural",
    "Partition",
    "QuantitySkew",
    "Shards",
]
