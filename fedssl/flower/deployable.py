"""Turns a run's flags into those of a deployment, and into the terms that its sites are sent.

The terms (`Terms`) are the flags, the code and the kinds of query that a run asks a site to accept.
A layer is the flags from one source, such as a config file or the command line, and later layers
win. Every error that can be found without asking a site is raised here.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fedssl.baselines import Alone
from fedssl.callbacks import Measure
from fedssl.callbacks.privacy_limits import NEEDS_A_GROUP
from fedssl.data.facts import DataFacts
from fedssl.data.partitions import Natural
from fedssl.data.sources.targets import CLASSES, FINDING, columns_in, targets_for
from fedssl.data.transforms import views_for
from fedssl.errors import UsageError
from fedssl.exchange.steps.secure_sum import fewest_in_sum
from fedssl.federation import Client, Federated
from fedssl.federation.federated import cohort_size_for
from fedssl.flower.allowed_flags import is_never_sent
from fedssl.flower.terms import CLASSIFIER, STATISTICS, TRAINING, Terms
from fedssl.methods import Method
from fedssl.models.export import is_exported, load_encoder
from fedssl.models.published import weights_file
from fedssl.options.declaring import is_stand_in
from fedssl.options.layers import Implied, Layer, as_layer
from fedssl.options.limits import constructor_hints
from fedssl.options.sizes import parse_size
from fedssl.run.building import check_flags, configure
from fedssl.run.config import Config
from fedssl.run.parsing import parse
from fedssl.run.parts import image_size_of, make_classifier, make_parts
from fedssl.runtime.seeding import seeded
from fedssl.runtime.text import listed
from fedssl.site.passes import try_loss
from fedssl.storage import code
from fedssl.storage.migrations.run_options import is_stored
from fedssl.version import __version__

_SECURE = "secure_aggregation"


def deployable(layers: list[Layer]) -> Config:
    """Returns the config of a deployment, and refuses options that real sites cannot work with."""
    config = configure(layers if _resumes(layers) else _with_deployment_defaults(layers))
    _check_deployable(config)
    if config["classifier.enabled"] and config["classifier.epsilon"] and not config["data.group"]:
        raise UsageError(f"--classifier.epsilon cannot cover {NEEDS_A_GROUP}")
    if config["data.shape"]:
        return config
    if not (size := image_size_of(config)):
        raise UsageError(
            "the sites must agree on a size: set --data.image_size, or --data.shape for arrays"
        )
    return config.with_values({"data.image_size": size})


def terms_of(config: Config, method: Method, classes: Sequence[str], sites: int) -> Terms:
    """Returns what a run with this config and these classes asks of each of its `sites` sites.

    A site gets the weights in the messages. So an encoder that is a file or an address at the
    server is named to the site only by its architecture.
    """
    values = config.completed_by({"method": method}).values() | {"data.classes": list(classes)}
    if is_exported(encoder := config.origin.name):
        values["encoder"] = config.origin.architecture
        values |= {} if weights_file(encoder) else {"norm": load_encoder(encoder).norm}
    elif "encoder" in values:  # a site takes no address of the hub
        values["encoder"] = encoder
    # Each site must read its table as the same kind, whatever happens to be in it.
    default_kind = CLASSES if len(columns := columns_in(values["data.targets"])) < 2 else FINDING
    values["data.targets"] = [f"{name}:{kind or default_kind}" for name, kind in columns] or None
    flags = as_layer({f: v for f, v in values.items() if not (is_never_sent(f) or is_stand_in(v))})
    sources = code.sources_of(config.code_for_sites())
    has_classifier = values["classifier.enabled"] and (
        values["classifier.epsilon"] or not config.is_changed("privacy")
    )
    verifies = method.user_verification and method.user_vectors != "learned"
    is_asked = {
        TRAINING: method.adapter.trains,
        STATISTICS: method.adapter.trains and (verifies or _calls_cohort_mean(flags, sites)),
        CLASSIFIER: has_classifier
        and (classes[1:] or targets_for(columns_in(values["data.targets"]), classes)),
    }
    bundle = {name: content.decode("latin-1") for name, content in sources.items()}
    sends_moments = method.adapter.trains and verifies and sites > 1
    in_moments = _sites_in_moments(config, sites) if sends_moments else None
    return Terms(
        flags, bundle, [kind for kind in is_asked if is_asked[kind]], __version__, in_moments
    )


def config_at_site(flags: Layer, own: Layer) -> Config:
    """Returns a site's config: the run's `flags`, overridden by the site's `own` flags.

    `pretrained` and `compile` are turned off, so the site downloads and compiles nothing.
    """
    config = parse([flags, own])
    return config.with_values(
        dict.fromkeys({"pretrained", "compile"} & config.options.keys(), False)
    )


def facts_of(config: Config, classes: Sequence[str], sites: list[str], images: int) -> DataFacts:
    """Returns what a server knows of the data at these sites, which hold `images` images in all."""
    levels = config.levels()
    size = levels.array_size or parse_size(config["data.image_size"])
    notes = [f"They stay at the sites {listed(sites)}."]
    targets = targets_for(columns_in(config["data.targets"]), classes)
    if not classes and not targets:
        notes.append("No classifier is made: sites send no names, so state --data.classes.")
    return DataFacts(
        classes=[] if targets else list(classes),
        site_names=sites,
        images=images,
        image_size=size,
        levels=levels,
        label_fraction=config["data.label_fraction"],
        notes=notes,
        targets=targets,
        has_chosen_column=bool(config["data.targets"]),
        has_masks=bool(config["data.masks"]),
        has_good_class=bool(config["data.good"]),
    )


def options_of(config: Config, parts: dict[str, Any]) -> dict[str, Any]:
    """Returns the arguments of `Federated`, from the config and the objects made from it."""
    options = parts | config.arguments("federation")
    return {name: value for name, value in options.items() if name in constructor_hints(Federated)}


def rehearse(config: Config, sites: list[str]) -> Terms:
    """Builds the run for these sites without data or training, and returns its terms.

    That refuses now, when a kit is written, what would otherwise be refused with the sites waiting.
    """
    check_flags(config, deployable)
    config = config.completed_by(parts := make_parts(config))
    terms = terms_of(config, parts["method"], config["data.classes"] or [], len(sites))
    config, size = config_at_site(terms.flags, {}), config["batch_size"]
    data = facts_of(config, config["data.classes"], sites, size * len(sites))
    clients = [Client(index, np.arange(size)) for index in range(len(sites))]
    run = Federated(clients=clients, **options_of(config, make_parts(config) | {"data": data}))
    if (classifier := make_classifier(config)).applies_to(run):
        classifier.task_of(run)
    if run.account:
        run.account.check_budget(config["rounds"])
    return terms


def _calls_cohort_mean(flags: Layer, sites: int) -> bool:
    """Returns whether the loss calls `cohort_mean`, by trying it on a model like a site's."""
    config = config_at_site(flags, {})
    data = facts_of(config, config["data.classes"], [""] * sites, sites * config["batch_size"])
    with seeded(config["seed"], "constructors"):
        parts = make_parts(config)
    method, views = parts["method"], views_for(parts["views"], data)
    method.initialise(data.spec(sites, views.normalisation), config["seed"])
    method.use_views(views)
    return bool(try_loss(method).values)


def _sites_in_moments(config: Config, sites: int) -> int:
    """Returns the fewest sites whose summed mean embeddings the server could see in a round.

    That is 1 without secure aggregation, where the server sees each site's reply.
    """
    if not config[_SECURE]:
        return 1
    cohort_size = cohort_size_for(sites, config["clients_per_round"], config["participation"])
    return fewest_in_sum(cohort_size, config["secure_threshold"])


def _resumes(layers: list[Layer]) -> bool:
    return any(layer.get("resume", "null") not in ("null", "None") for layer in layers)


def _with_deployment_defaults(layers: list[Layer]) -> list[Layer]:
    """Returns the layers with two defaults added: one client per site, and secure aggregation.

    A `secure_aggregation` in a simulation's stored config.yaml is ignored, since it may be off
    there without anyone having chosen so.
    """
    chosen = [layer[_SECURE] for layer in layers if _SECURE in layer and not is_stored(layer)]
    one_client_each = Implied({"data.source": "sites", "partition": "Natural"})
    secure = Implied({_SECURE: chosen[-1] if chosen else "true"})
    return [one_client_each, *layers[:-1], secure, layers[-1]]


def _check_deployable(config: Config) -> None:
    """Refuses the options that need images or models at the server, or several processes."""
    algorithm = config.classes["algorithm"]
    measures = [type(c).__name__ for c in config.make_callbacks() if isinstance(c, Measure)]
    public = config["data.public_source"] or config["data.public_fraction"]
    refusals = [
        (algorithm.needs_public_images, "algorithm", "every site would need the public images"),
        (issubclass(algorithm, Alone), "algorithm", "its models never leave the sites"),
        (public, "data.public_*", "every site would need the public images"),
        (config["centralized"], "centralized", "it pools the images"),
        (config.classes["partition"] is not Natural, "partition", "each site is one client"),
        (config["data.labels_by"] == "client", "data.labels_by", "it needs all sites' labels"),
        (config["devices"] not in (None, 1), "devices", "the server is one process"),
        (measures, f"callbacks {', '.join(measures)}", "the server has no images to measure on"),
    ]
    for applies, flag, reason in refusals:
        if applies:
            named = f"--{flag} {config.values().get(flag, '')}".strip()
            raise UsageError(f"Flower cannot carry {named}, as {reason}: drop it, or simulate")
