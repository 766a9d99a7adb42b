"""Every shipped method and baseline resumes exactly, and gives one result on two ranks."""

import pytest
import torch
from helpers import long
from shipped import BROADEST, CASES, CHEAP, OTHERS
from torch import nn
from torchvision.transforms import v2

import fedssl
from fedssl.testing import contract_test

pytestmark = [pytest.mark.xdist_group("contract"), pytest.mark.usefixtures("forks")]


class OwnNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.mix = nn.Conv2d(3, 8, 5, 4), nn.Linear(72, 12)

    def forward(self, images):
        return self.mix(self.convolution(images).tanh().view(len(images), -1))


def own_transform():
    return v2.Compose([v2.RandomResizedCrop(16), v2.ToImage(), v2.ToDtype(torch.float32, True)])


OWN = ["--encoder=test_contract.OwnNetwork", "--views.transform=test_contract.own_transform"]
test_shipped = contract_test({name: CASES[name] for name in BROADEST} | {"own": OWN})
THE_OTHERS = contract_test({name: CASES[name] for name in OTHERS})


@pytest.mark.parametrize("case", OTHERS)
@pytest.mark.parametrize("promise", ["graphs", *long("resume", "clients", "batch")])
def test_the_other_shipped(case, promise, tmp_path_factory):
    THE_OTHERS(case, promise, tmp_path_factory)


class Leaky(fedssl.SimCLR):
    """Keeps state in a plain attribute, which passes between clients and is never saved."""

    steps = 0

    def objective(self, z1, z2):
        self.steps += 1
        return super().objective(z1, z2) * torch.tensor(float(self.steps)).sqrt()


LEAKY = contract_test({"leaky": ["--method=test_contract.Leaky", *CHEAP]})


@pytest.mark.parametrize("promise", ["resume", "clients"])
def test_a_method_that_breaks_the_contract_fails_it(promise, tmp_path_factory):
    with pytest.raises(AssertionError, match="Tensor-likes are not"):
        LEAKY("leaky", promise, tmp_path_factory)


class Anchored(fedssl.SimCLR):
    def build(self, spec):
        super().build(spec)
        self.register_buffer("anchor", torch.zeros(8), persistent=False)

    def objective(self, z1, z2):
        self.unread = z1.detach()
        return super().objective(z1, z2) + (z1 - self.anchor).square().mean()


class Copies(fedssl.Average):
    def train(self, site):
        site.model.anchor.copy_(torch.ones(8) * site.client.id)
        site.fit()


class Replaces(fedssl.Average):
    def train(self, site):
        site.model.anchor = torch.ones(8) * site.client.id
        site.fit()


ANCHORED = contract_test(
    {
        name: ["--method=test_contract.Anchored", f"--algorithm=test_contract.{name}"]
        for name in ("Copies", "Replaces")
    }
)


def test_a_new_tensor_at_each_visit_fails_the_contract(tmp_path_factory):
    ANCHORED("Copies", "graphs", tmp_path_factory)
    with pytest.raises(AssertionError, match=r"reads \['anchor'\] from a new tensor"):
        ANCHORED("Replaces", "graphs", tmp_path_factory)
