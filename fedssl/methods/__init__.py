"""The self-supervised methods. Each is a LightningModule that knows nothing of federation."""

from fedssl.methods.barlow_twins import BarlowTwins
from fedssl.methods.base import Method
from fedssl.methods.byol import BYOL
from fedssl.methods.context import Context
from fedssl.methods.dino import DINO
from fedssl.methods.distillation import Distillation
from fedssl.methods.isogclr import ISogCLR
from fedssl.methods.kernel_infonce import KernelInfoNCE
from fedssl.methods.mae import MAE
from fedssl.methods.moco import MoCo
from fedssl.methods.simclr import SimCLR
from fedssl.methods.simsiam import SimSiam
from fedssl.methods.sogclr import SogCLR
from fedssl.methods.spectral_cl import SpectralCL
from fedssl.methods.supervised import Supervised
from fedssl.methods.vicreg import VICReg

__all__ = [
    "BYOL",
    "DINO",
    "MAE",
    "BarlowTwins",
    "Context",
    "Distillation",
    "ISogCLR",
    "KernelInfoNCE",
    "Method",
    "MoCo",
    "SimCLR",
    "SimSiam",
    "SogCLR",
    "SpectralCL",
    "Supervised",
    "VICReg",
]
