"""Published methods of federated self-supervised and semi-supervised learning, one in each file.

Each is an algorithm (a subclass of `Average`, which decides what is exchanged), and where it needs
one, a method (a subclass of `Method`, which decides the loss). They use only the hooks that any
user has, so they also serve as examples. `configs/baselines` has the settings of each.
"""

from fedssl.baselines.alone import Alone
from fedssl.baselines.cbafed import CBAFed
from fedssl.baselines.featarc import AlignedSimCLR, FeatARC
from fedssl.baselines.fedca import DictionaryCL, FedCA
from fedssl.baselines.fedema import FedEMA
from fedssl.baselines.fedmoco import FedMoCo, MetadataMoCo
from fedssl.baselines.fedsc import FedSC, SharedSpectral
from fedssl.baselines.fedu import FedU
from fedssl.baselines.hetero_ssfl import HeteroSSFL, KernelAlignedBYOL
from fedssl.baselines.ldawa import LDAWA
from fedssl.baselines.orchestra import ClusterPrediction, Orchestra
from fedssl.baselines.semifed import Consistency, SemiFed

__all__ = [
    "LDAWA",
    "AlignedSimCLR",
    "Alone",
    "CBAFed",
    "ClusterPrediction",
    "Consistency",
    "DictionaryCL",
    "FeatARC",
    "FedCA",
    "FedEMA",
    "FedMoCo",
    "FedSC",
    "FedU",
    "HeteroSSFL",
    "KernelAlignedBYOL",
    "MetadataMoCo",
    "Orchestra",
    "SemiFed",
    "SharedSpectral",
]
