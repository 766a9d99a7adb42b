"""An encoder of the user's travels to the sites as code that each of them must approve."""

from dataclasses import replace
from pathlib import Path

import torch
from grid import FLAGS, deploy, simulate
from helpers import saved_weights

from fedssl.flower.deployable import deployable, rehearse
from fedssl.flower.policy import Policy
from fedssl.options.layers import read_arguments

MODULE = """
from torch import nn

def make():
    return nn.Sequential(nn.Conv2d(3, 4, 3, 2), nn.Tanh(), nn.AdaptiveAvgPool2d(2))
"""


def test_the_sites_train_the_module_of_a_bundle_that_they_approved(sites):
    Path("net.py").write_text(MODULE)
    terms = rehearse(deployable(read_arguments([*FLAGS, "--encoder=net.make"])), ["a", "b", "c"])
    assert terms.bundle == {"net.py": MODULE}

    def objections(terms, *approved):
        return list(Policy(source="x", masking=False, approved=approved).objections(terms))

    assert terms.bundle_hash in objections(terms)[0]
    assert not objections(terms, terms.bundle_hash)
    installed = replace(terms, flags=terms.flags | {"encoder": "installed.make"})
    assert "installed.make as --encoder" in objections(installed, terms.bundle_hash)[0]

    for settings in sites.nodes.values():
        settings["approved"] = [terms.bundle_hash]
    deployed, simulated = deploy(sites, "--encoder=net.make"), simulate("--encoder=net.make")
    torch.testing.assert_close(
        saved_weights(deployed), saved_weights(simulated), rtol=1e-4, atol=1e-5
    )
