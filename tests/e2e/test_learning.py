"""The shipped recipes learn. These are shortened; the docs give the full runs' figures."""

import pytest
from helpers import rows

from fedssl.options.layers import read_arguments
from fedssl.run.building import configure, make_run

pytestmark = pytest.mark.long


def accuracies(*flags, out="run"):
    """The probe's, before and after."""
    quiet = ["--eval_every=1000", "--wandb.mode=disabled", "--report=false", f"--out={out}"]
    config = configure(read_arguments([*flags, *quiet]))
    make_run(config, [config.make("probe")]).fit()
    table = rows(out)
    return table[0]["probe/accuracy"], table[-1]["probe/accuracy"]


def test_the_demo_learns():
    before, after = accuracies("--rounds=60")
    assert after - before >= 0.08


def test_the_quick_recipe_learns_on_real_cifar(real_data):
    flags = ["--config=configs/cifar10/quick.yaml", f"--data.source={real_data / 'cifar10'}"]
    before, after = accuracies(*flags, "--rounds=100")
    assert after - before >= 0.04


def test_the_cohort_beats_local_simclr_under_label_skew(real_data):
    flags = ["--config=configs/cifar10/small.yaml", "--config=configs/parts/glimpse.yaml"]
    flags += [f"--data.source={real_data / 'cifar10'}", "--data.image_size=16", "--rounds=40"]
    _, local = accuracies(*flags, "--method.user_verification=0", out="local")
    _, federated = accuracies(*flags)
    assert federated - local >= 0.015
