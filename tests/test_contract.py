"""Every shipped method and baseline resumes exactly, and gives one result on two ranks."""

import pytest
import torch
from helpers import ROOT

import fedssl
from fedssl.testing import contract_test

pytestmark = [pytest.mark.xdist_group("contract"), pytest.mark.usefixtures("forks")]

CHEAP = "--encoder=tiny_cnn", "--rounds=3"
# So that so few rounds reach each mechanism.
EARLY = {
    "cbafed": "--data.label_fraction=0.5 --algorithm.warmup=0.25 --algorithm.threshold=0 "
    "--algorithm.labelled_fits=6 --rounds=6",
    "cohort": "--dropout=0.2",
    "fedca": "--algorithm.pretrain_steps=2",
    "fedmoco": "--method.queue_size=64 --algorithm.eta=0.5",
    "fedu": "--algorithm.threshold=0",
    "hetero_ssfl": "--algorithm.encoders=[small_cnn]",
    "ldawa": "--algorithm.warmup=1",
    "moments": "--dropout=0.2 --participation=1 --views.first_scale=0.5",
    "median": "--participation=0.75 --faulty=0.4 --fault=noisy --fault_scale=1 --stragglers=0.5 "
    "--local_steps=3",
    "trimmed_mean": "--participation=0.75 --faulty=0.4 --fault=nonfinite --drop_nonfinite "
    "--method=BYOL --image_budget=130",
    "mae": "--encoder=tiny_vit --method.user_verification=1",
    "orchestra": "--algorithm.server_steps=5 --algorithm.local_clusters=2 --method.clusters=4",
    "private": "--privacy.seed=1 --privacy.clip=0.01 --privacy.adaptive --privacy.count_noise=2",
    "semifed": "--algorithm.every=2 --algorithm.confidence=0 --algorithm.most=3 --rounds=4",
    "simclr": "--data.label_fraction=0.5 --method.user_verification=1 --dropout=0.4",
    "simsiam": "--lr=0.003",  # the tiny recipe's own, which its config would replace
}
FILES = [*sorted(ROOT.glob("configs/methods/*")), *sorted(ROOT.glob("configs/baselines/*"))]

test_shipped = contract_test(
    {path.stem: [f"--config={path}", *CHEAP, *EARLY.get(path.stem, "").split()] for path in FILES}
)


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
