"""A site holds one chunk of its examples at a time."""

import subprocess
import sys

import pytest
import torch
from helpers import ROOT, blobs
from in_memory import fit_on, site_of, task_for

from fedssl.heads import site
from fedssl.heads.gate.ledger import Ledgers

PROGRAM = """
import resource, sys, torch
from in_memory import fit_on, task_for
from fedssl.heads.gate.ledger import Ledgers

images, width, classes, is_gated = map(int, sys.argv[1:])
labels, features = torch.arange(images) % classes, torch.randn(images, width)
features[range(images), labels] += 20
task = task_for(classes, is_gated=is_gated)
fitted = fit_on(task, {"train": (features, labels)}, ledgers=Ledgers() if is_gated else None)
assert (fitted.head(features[:999]).argmax(1) == labels[:999]).all()
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
print(peak if sys.platform == "darwin" else 1024 * peak)
"""


@pytest.mark.parametrize("is_gated", [False, True])
def test_chunks_keep_groups_whole_and_change_nothing(monkeypatch, is_gated):
    def fitted():
        return fit_on(task, splits, ledgers=Ledgers() if is_gated else None)

    splits = {
        name: (*blobs(200, seed=seed), torch.randint(60, (200,)) + 100 * seed)
        for seed, name in enumerate(("train", "test", "unlabelled"))
    }
    task = task_for(self_training=2, is_gated=is_gated)
    whole = fitted()
    monkeypatch.setattr(site, "_CHUNK_VALUES", 40 * 12)
    monkeypatch.setattr(site, "_MIN_CHUNK_ROWS", 1)
    chunks = list(site_of(task, splits).chunks("train", {}))
    assert max(len(chunk.groups) for chunk in chunks) < 50
    assert sum(len(chunk.groups.unique()) for chunk in chunks) == len(splits["train"][2].unique())
    for name in ("head", "extras", "tallies"):
        torch.testing.assert_close(
            getattr(fitted(), name), getattr(whole, name), rtol=1e-4, atol=1e-4
        )


@pytest.mark.long
@pytest.mark.parametrize("sizes", ["200000 384 10 0", "200000 384 10 1", "10000 2048 1000 1"])
def test_a_large_head_fits_in_three_gigabytes(sizes, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", f"{ROOT}:{ROOT}/tests")
    peak = subprocess.check_output([sys.executable, "-c", PROGRAM, *sizes.split()])
    print(f"{sizes}: {int(peak) / 1e9:.2f} GB")
    assert int(peak) < 3e9
