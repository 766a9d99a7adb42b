"""The table of docs/results/few-labels.md: `python -m benchmarks.defects SOLAR`."""

import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from jsonargparse import auto_cli
from sklearn.metrics import roc_auc_score
from torch import Tensor

from fedssl.evaluation.patches import Patches, Sampling
from fedssl.heads.census import Census
from fedssl.heads.fitting import fit
from fedssl.heads.gate.ledger import Ledgers
from fedssl.heads.site import HeadSite
from fedssl.heads.tasks import Defects
from fedssl.models.detector import image_score, squared_distances
from fedssl.options.layers import read_arguments
from fedssl.reporting.tables import render
from fedssl.run.building import configure
from fedssl.run.frozen import frozen_sites
from fedssl.run.parts import make_data
from fedssl.runtime.products import quick_products

# The bank gets the best of these numbers of farthest patches, on the tuning images.
_FARTHEST = 1, 3, 5, 10


@torch.no_grad()
@quick_products()
def main(source: Path, flags: str = "") -> None:
    """Scores three quarters of the test images. Settings were chosen on every fourth.

    Args:
        source: A folder of sites, each with train/good, test/good and test/defect.
        flags: More flags of train.
    """
    arguments = ["--config=configs/defects.yaml", f"--data.source={source}", "--data.group=none"]
    config = configure(read_arguments([*arguments, *flags.split()]))
    sites = frozen_sites(config, data := make_data(config), Ledgers())
    task = sites.task
    assert isinstance(task, Defects)
    patches, sampling, start = (
        Patches.of(sites.features),
        Sampling(task.depths),
        time.process_time(),
    )
    train = torch.stack([patches.tokens(row, sampling) for row in range(len(data.train))])
    places = sites.catalogue.indices("test", torch.arange(len(data.test))).tolist()
    test = torch.stack([patches.tokens(place, sampling) for place in places])
    print(f"The tokens took {time.process_time() - start:.0f} s.", flush=True)
    is_tuned = np.argsort(np.argsort(data.test.names)) % 4 == 0
    labels, owners = data.test.labels.numpy(), np.asarray(data.test.sites)

    def scores_of(task: Defects, members: list[int]) -> np.ndarray:
        site = HeadSite(task, sites.catalogue.site_images(sites.features, members))
        fitted = fit(task, site.answer, Census(), is_whole=False)
        assert fitted
        weight, bias = (each.float() for each in fitted.head)
        return np.array([image_score(squared_distances(own, weight, bias)) for own in test])

    everyone, start = list(range(len(data.site_names))), time.process_time()
    found = {"Ours": scores_of(task, everyone)}
    print(f"The mixture took {time.process_time() - start:.0f} s to fit and to score.", flush=True)
    single = Defects(task.false_alarms, 0, task.depths).bind(task.outputs, task.settings)
    assert isinstance(single, Defects)
    found["One Gaussian"] = scores_of(single, everyone)
    found["Each site's own"] = np.choose(owners, [scores_of(task, [site]) for site in everyone])
    nearest = _nearest_patches(train, test)
    each = [nearest.topk(count).values.mean(dim=1).numpy() for count in _FARTHEST]
    found["Memory bank"] = max(each, key=lambda own: roc_auc_score(labels[is_tuned], own[is_tuned]))
    table = [["", "AUROC", *data.site_names, "false alarms", "defects found"]]
    for name, scores in found.items():
        parts = (~is_tuned & own for own in (True, *(owners == site for site in everyone)))
        figures = [roc_auc_score(labels[rows], scores[rows]) for rows in parts]
        called = [(scores[~is_tuned & (labels == label)] > 1).mean() for label in (0, 1)]
        table.append([name, *(f"{100 * figure:.1f}" for figure in figures + called)])
    table[-1][-2:] = "", ""  # a bank has no threshold
    print(render(table, "markdown"))


def _nearest_patches(train: Tensor, test: Tensor) -> Tensor:
    """Returns each test patch's cosine distance from the nearest of all training patches."""
    bank = F.normalize(train.flatten(0, 1)).split(8192)
    each = (torch.stack([(F.normalize(own) @ part.T).amax(1) for part in bank]) for own in test)
    return 1 - torch.stack([similarities.amax(0) for similarities in each])


if __name__ == "__main__":
    auto_cli(main)
