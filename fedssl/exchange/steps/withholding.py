"""Keeps a real site from sending anything that the run's privacy budget does not cover."""

from dataclasses import replace

import torch

from fedssl.exchange.steps.base import UpdateStep
from fedssl.site.messages import Update
from fedssl.site.site import Site


class Withholding(UpdateStep):
    """Has the site send no metrics or counts, and zeros for an update that is not finite."""

    def at_client(self, update: Update, site: Site) -> Update:
        site.withholds_log = True
        if update.is_finite():
            return update
        print("Training here gave values that are not finite, so the site sends zeros.", flush=True)
        return replace(
            update, delta={name: torch.zeros_like(t) for name, t in update.delta.items()}
        )
