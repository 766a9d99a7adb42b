"""From flags and config files to a `Run`: `make_run(configure(read_arguments(flags)))`."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from lightning.pytorch import Callback

from fedssl.callbacks.pooled import ServerSteps
from fedssl.callbacks.privacy_limits import WHOLE
from fedssl.data import ImageData
from fedssl.data.partitions import IID
from fedssl.errors import UsageError
from fedssl.federation import Federation, Pooled, Uncompressed
from fedssl.federation.refusals import check_cohort_size, check_secure, check_stragglers
from fedssl.models.export import is_described
from fedssl.options.layers import (
    NO_VALUE,
    Implied,
    Layer,
    is_set,
    merged,
    read_file,
    shipped_config,
)
from fedssl.options.marks import PER_LAUNCH
from fedssl.run.candidates import candidate_configs, choose_candidate, simulated_loss
from fedssl.run.config import Config
from fedssl.run.flags import marks_of
from fedssl.run.idle import idle_flags, refuse_idle_flags
from fedssl.run.metric_names import check_metric_flags
from fedssl.run.parsing import parse
from fedssl.run.parts import make_classifier, make_data, make_parts
from fedssl.run.roles import ROLES
from fedssl.run.run import Run
from fedssl.run.workspace import Workspace
from fedssl.runtime.seeding import seeded
from fedssl.storage import RunFolder
from fedssl.storage.migrations.resuming import may_stand_in_for_start


def configure(layers: list[Layer]) -> Config:
    """Returns the config of a training run, in which these layers override the starting values.

    Each layer holds the flags of one config file or of the command line. A resumed run starts from
    its stored options. A new one starts from the defaults, with `configs/demo.yaml` over them for
    as long as the data is the demo's.
    """
    resume = merged(layers).get("resume", "null")
    if resume in ("null", "None", NO_VALUE):
        return _configure_new_run(layers)
    return _configure_resumed_run(RunFolder(resume), layers)


def check_flags(config: Config, configure: Callable[[list[Layer]], Config] = configure) -> None:
    """Refuses what the flags alone show to be wrong, before any image is read.

    Args:
        config: The run's settings. If it has `--candidates`, each of them is checked.
        configure: The function that made the config from its layers.
    """
    configs = []
    for own in candidate_configs(config, configure).values() or [config]:
        with seeded(own["seed"], "constructors"):
            parts = make_parts(own)
            make_classifier(own)
            check_metric_flags(own)
        if parts["privacy"] and own["centralized"]:
            raise UsageError("--privacy protects clients, and --centralized has none: drop one")
        _check_federation_flags(own, parts)
        configs.append(own.completed_by(parts))  # a method may set a flag that others need
    refuse_idle_flags(configs)


def make_run(config: Config, measures: Sequence[Callback] | None = None) -> Run:
    """Returns the run that a config describes, ready to train.

    The cheap parts come first, so that a mistake in them does not wait for the data.

    Args:
        config: The run's settings.
        measures: The callbacks that evaluate the encoder, in place of the usual probe and others.
    """
    started = time.monotonic()
    is_first_rank = Workspace(config).is_first
    check_flags(config)
    config = choose_candidate(config, configure, simulated_loss, is_first_rank)
    with seeded(config["seed"], "constructors"):
        parts, callbacks = make_parts(config), config.make_callbacks()
        config = config.completed_by(parts | {"task": config.make("task")})
        data, pooled = make_data(config), None
        if config["centralized"]:
            federation = _federation_to_match(config, data, parts)
            config = config.with_values({"clients_per_round": federation.clients_per_round})
            has_server_step = not parts["server"].only_averages
            pooled = Pooled.matching(federation, as_one=has_server_step)
            if has_server_step:
                callbacks.insert(0, ServerSteps(parts["server"]))
        else:
            model = config.make("federation", data=data, **parts)
    if pooled:  # the federation has built its method for clients
        with seeded(config["seed"], "constructors"):
            model = config.make("method")
    run = Run(model, pooled, measures=measures, callbacks=callbacks, config=config)
    run.started = started
    return run


def _configure_new_run(layers: list[Layer]) -> Config:
    """Returns a new run's config, with other defaults for the demo and a pretrained encoder."""
    given = merged(layers)
    is_demo = given.get("data.source", "demo") == "demo"
    recipe = read_file(shipped_config("configs/demo.yaml")) if is_demo else {}
    if is_set(given, "classifier.epsilon"):  # its guarantee allows no random share of the images
        recipe |= {f"data.{name}": text for name, text in WHOLE.items()}
    config = parse([Implied(recipe), *layers])
    if not config.origin.is_trained:
        return config
    recipe = {flag: text for flag, text in recipe.items() if not flag.startswith("server")}
    # Adam's first step moves every weight by its rate, however little the clients moved it.
    if not any(flag.startswith("server") for flag in given):
        recipe["server"] = "FedAvg"
    if config["rounds"] == 1 and "method.head_warmup" in config.options:
        recipe["method.head_warmup"] = "0"  # or the encoder would never train
    return parse([Implied(recipe), *layers])


def _configure_resumed_run(folder: RunFolder, layers: list[Layer]) -> Config:
    """Returns the folder's stored options, overridden by the layers.

    Those that hold for one launch only, such as the hardware, are not taken from the folder.
    """
    if not folder.config.is_file():
        raise UsageError(f"--resume {folder.path} holds no config.yaml: give a run's folder")
    stored = folder.read_flags(for_training=True)
    inherited = {flag: text for flag, text in stored.items() if PER_LAUNCH not in marks_of(flag)}
    config = parse([Implied(inherited), *layers])
    # The file that it started from may be gone or changed. The checkpoint has all the weights.
    began_from_file = bool(config.start or config.get("encoder_weights"))
    if (
        began_from_file
        and config.classes["method"].trains_named_encoder
        and may_stand_in_for_start(folder.path)
        and folder.checkpoint.exists()
        and is_described(folder.encoder)
    ):
        own_encoder = {"encoder": str(folder.encoder), "encoder_weights": None}
        return replace(config, substitutes=own_encoder)
    return config


def _check_federation_flags(config: Config, parts: dict[str, Any]) -> None:
    """Makes those of a federation's own checks that need no data."""
    check_stragglers(config["stragglers"], config["local_steps"])
    cohort = None if config["participation"] else config["clients_per_round"]
    if config["centralized"] or not cohort:
        return
    # A partition of the user's, like Natural, may make any number of clients.
    if config["partition"] in ROLES["partition"].built_in and not config["data.sites"]:
        check_cohort_size(cohort, parts["partition"].clients)
    if config["secure_aggregation"]:
        is_compressed = not isinstance(parts["compression"], Uncompressed)
        compression = type(parts["compression"]).__name__ if is_compressed else None
        check_secure(parts["algorithm"], compression, cohort)


def _federation_to_match(config: Config, data: ImageData, parts: dict[str, Any]) -> Federation:
    """Returns the federation that these flags would give without `--centralized`.

    Pooled training takes from it only the number of images in a round, so a setting of the clients
    must not cause an error. Where the partition cannot be made, it is made for fewer clients.
    """
    partition, seed = parts["partition"], config["seed"]
    try:
        clients = len(partition(data.train, seed).members)
    except UsageError as refusal:
        partition.clients = clients = max(min(partition.clients, len(data.train) // 2), 1)
        try:
            partition(data.train, seed)
        except UsageError:
            partition = IID(clients=clients)
        data.notes.append(
            f"A round is sized for {clients} {type(partition).__name__} clients, as a federation "
            f"would refuse these settings ({refusal})."
        )
    cohort = min(config["clients_per_round"] or 10, clients)
    own = {"partition": partition, "algorithm": None, "clients_per_round": cohort, "data": data}
    defaults, idle = config.sections["federation"].defaults, idle_flags(config)
    without_idle = config.with_values({flag: defaults[flag] for flag in defaults if flag in idle})
    return without_idle.make("federation", **parts | own)
