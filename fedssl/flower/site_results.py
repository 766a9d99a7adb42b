"""Writes what a run leaves with a site: the classifier, its own head, and its own scores."""

from pathlib import Path

import torch

from fedssl.federation import Site, Update
from fedssl.flower.policy import Policy
from fedssl.heads.doubts import write_doubts
from fedssl.heads.site_report import SiteRowResult
from fedssl.models.classifier import save_classifier
from fedssl.models.sealed import load_sealed, save_sealed
from fedssl.runtime.files import CLASSIFIER_FILE
from fedssl.runtime.text import printable
from fedssl.storage.site_table import totals_of, write_sites


class SiteResults:
    """A site's folder of results for one run, which `fedssl predict` and `suggest` can read."""

    def __init__(self, policy: Policy, run: int) -> None:
        self.site, self.path = policy.site, Path(policy.results).expanduser() / f"{run:x}"
        self._totals = policy.file("totals", f"-{run:x}.safetensors")

    def keep(self, result: SiteRowResult) -> None:
        """Writes the classifier, and the site's own head, its scores and its doubtful labels.

        It also stores the totals of those scores, for `totals` to send.
        """
        site, (features, shipped) = result.report.site, result.shipped
        for folder in (self.path, self._totals.parent):
            folder.mkdir(parents=True, exist_ok=True)
        save_classifier(site.task.module(features.encoder, shipped), self.path / CLASSIFIER_FILE)  # type: ignore[arg-type]
        row = result.save(self.path, self.site)
        write_sites([row], site.task.outputs.names, self.path / "sites.csv")
        write_doubts([site], result.report.terms, shipped.left_out_args, self.path / "doubts.csv")
        save_sealed({"totals": torch.from_numpy(totals_of(row.figures))}, self._totals)
        print(printable(f"The classifier and this site's own head are in {self.path}."), flush=True)

    def totals(self, site: Site) -> Update:
        """Answers the query for a masked sum of all sites' scores, from what `keep` stored."""
        return Update(site.client, extras=load_sealed(self._totals))
