"""Under privacy, a real site tells nothing of its training but what the account covers."""

from dataclasses import replace

import torch

from fedssl.exchange.steps.base import UpdateStep
from fedssl.site.messages import Update
from fedssl.site.site import Site


class Withholding(UpdateStep):
    """It sends no metric or count, and an update that is not finite becomes one of zeros."""

    def at_client(self, update: Update, site: Site) -> Update:
        site.is_silent = True
        if update.is_finite():
            return update
        print("Training here gave values that are not finite, so the site sends zeros.", flush=True)
        return replace(
            update, delta={name: torch.zeros_like(t) for name, t in update.delta.items()}
        )
