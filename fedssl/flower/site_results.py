"""What a run leaves with a site: the classifier, the site's own head, its row and its doubts."""

from pathlib import Path

import torch

from fedssl.classifier.doubts import write_doubts
from fedssl.classifier.site_report import SiteResult
from fedssl.federation import Site, Update, unnest
from fedssl.flower.policy import Policy
from fedssl.models.classifier import Classifier, save_classifier, save_own_head
from fedssl.models.sealed import load_sealed, save_sealed
from fedssl.runtime.files import CLASSIFIER_FILE
from fedssl.runtime.text import printable
from fedssl.storage.site_table import SiteRow, totals_of, write_sites


class SiteResults:
    """A folder that `fedssl predict` and `fedssl suggest` take as a run."""

    def __init__(self, policy: Policy, run: int) -> None:
        self.site, self.path = policy.site, Path(policy.results).expanduser() / f"{run:x}"
        self._totals = policy.file("totals", f"-{run:x}.safetensors")

    def keep(self, result: SiteResult) -> None:
        half, shipped, data = result.half, unnest("shipped", result.given), result.half.run.data
        for folder in (self.path, self._totals.parent):
            folder.mkdir(parents=True, exist_ok=True)
        classifier = Classifier(half.features.encoder, shipped, *data.outputs)  # type: ignore[arg-type]
        save_classifier(classifier, self.path / CLASSIFIER_FILE)
        save_own_head(*result.own, shipped["bias"], self.path, self.site)
        figures = {name: values.tolist() for name, values in result.figures.items()}
        row = SiteRow(self.site, len(result.client.rows), figures)
        write_sites([row], [target.name for target in data.targets], self.path / "sites.csv")
        use = half.use_of(result.client.id, result.given)
        write_doubts(half, [0], use, unnest("held_out", result.given), self.path / "doubts.csv")
        save_sealed({"totals": torch.from_numpy(totals_of(figures))}, self._totals)
        print(printable(f"The classifier and this site's own head are in {self.path}."), flush=True)

    def totals(self, site: Site) -> Update:
        return Update(site.client.id, extras=load_sealed(self._totals))
