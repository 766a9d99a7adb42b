"""Builds what a real site trains with: its data, and a `Federation` of its one client.

The site then runs that client with the same code as a simulation, and so gets the same results.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from fedssl.data import Assignment, ImageData
from fedssl.data.sources import Hints, open_source
from fedssl.data.stored_split import write_split
from fedssl.federation import Federation, Weights
from fedssl.flower.policy import Policy, refuse
from fedssl.flower.site_folder import SiteFolder
from fedssl.flower.site_groups import against_split_groups
from fedssl.flower.site_split import as_split_before
from fedssl.flower.wire import VisitRequest
from fedssl.models import Encoder
from fedssl.models.freezing import frozen_tensors
from fedssl.run.config import Config
from fedssl.run.parts import make_parts
from fedssl.runtime.files import SPLIT_FILE
from fedssl.runtime.ranks import Ranks
from fedssl.runtime.seeding import seeded
from fedssl.site.weights import copy_into


def load_site_data(policy: Policy, config: Config, split: Path | None = None) -> ImageData:
    """Returns the site's images, with the train, validation and test split of a simulation.

    Args:
        policy: The site's own settings, which give its name and where its images are.
        config: The run's options, as the site has accepted them.
        split: The folder with the stored split, if the run has begun before.
    """
    root = Path(policy.root).expanduser()
    has_targets = bool(config["data.targets"] or policy.tables)
    hints = Hints(encoding=policy.encoding, group=config["data.group"], has_targets=has_targets)
    source = open_source(policy.source, root, download=False, hints=hints)
    # Whatever sites its files may name, they are all this one's.
    splits = {
        name: replace(listing, sites=np.zeros(len(listing), int))
        for name, listing in source.splits.items()
    }
    source = replace(source, splits=splits, sites=[policy.site])
    refuse(against_split_groups(policy, config, source))

    def make(stored: Path | None) -> ImageData:
        return config.make("data", source=source, split=stored and str(stored))

    is_gated = config["classifier.enabled"] and not config["classifier.epsilon"]
    return as_split_before(policy, config, make) if is_gated and not split else make(split)


def build_federation(
    policy: Policy, config: Config, folder: SiteFolder, request: VisitRequest, frozen: Weights
) -> Federation:
    """Returns a federation that holds only this site's client, on its device and ready to train.

    Args:
        policy: The site's own settings.
        config: The run's options, as the site has accepted them.
        folder: Where the site keeps this run's files.
        request: The message that is being answered.
        frozen: The model's frozen tensors, if the request brought them. If it is empty, they are
            loaded from `folder`.
    """
    folder.path.mkdir(0o700, parents=True, exist_ok=True)
    has_begun = request.redraws_split or (folder.path / SPLIT_FILE).exists()
    data = load_site_data(policy, config, folder.path if has_begun else None)
    folder.check_images(data)
    write_split(data.split_keys, folder.path)
    with seeded(config["seed"], "constructors"):
        own_client = Assignment(
            [np.arange(len(data.train))],
            is_natural=True,
            first=request.client,
            elsewhere=request.clients - 1,
        )
        parts = make_parts(config) | {"partition": own_client}
        federation: Federation = config.make(
            "federation", data=data, client_folder=folder.path, **parts
        )
    if federation.account:  # which could not tell that it is deployed if this is the only site
        federation.account.is_cohort_public = True
    # The weights may come from a pretrained encoder that only the server has.
    for encoder in (module for module in federation.modules() if isinstance(module, Encoder)):
        encoder.scaling |= request.scaling  # which the site's own files are saved with
        for name, values in request.scaling.items():
            encoder.get_buffer(name).copy_(torch.tensor(values).view(-1, 1, 1))
    if own_frozen := frozen_tensors(federation.method):
        copy_into(own_frozen, folder.store_or_load("frozen", frozen))
    device = torch.empty(0, device=config.make("hardware").device_type).device
    federation.to(device).prepare(Ranks(device=device), request.rounds)
    federation.open_sites()
    return federation
