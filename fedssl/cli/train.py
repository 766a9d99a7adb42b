"""`fedssl train`, and the help of the whole program. The short help needs no torch."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from fedssl.cli.commands import PURPOSES
from fedssl.options.layers import CLASS_FLAGS, Layer, read_arguments

if TYPE_CHECKING:
    from fedssl.run.config import Config

SHORT_HELP = """\
usage: python train.py [--config FILE] [flags], or fedssl COMMAND [flags]

With no flags, it trains a small demo. The common flags:
  --config FILE           A YAML file of flags, such as configs/cifar10/quick.yaml.
  --data.source NAME      cifar10, an image folder, a CSV manifest or Parquet files.
  --method CLASS          SimCLR, BYOL, DINO and others, or your module.Class.
  --encoder NAME          resnet18, timm/NAME or a run; --adapter says what of it trains.
  --partition CLASS       IID, LabelSkew and others; Natural makes a client of each site.
  --partition.clients N   How many clients; --clients_per_round N of them train in a round.
  --rounds N              With --local_epochs N, --batch_size N, --lr RATE and --seed N.
  --devices N             GPUs or CPU processes; see --accelerator and --precision.
  --out FOLDER            Where the run goes; --resume FOLDER goes on with one.
--help-all lists every flag, and --method BYOL --help those of one class.

The commands, each with its own --help:
  train     Train an encoder across simulated clients.
""" + "\n".join(
    f"  {name:<10}{purpose}" for name, purpose in PURPOSES.items() if name not in ("server", "site")
)

_INTRODUCTION = """\
usage: fedssl train [--config FILE]... [flags]

Later files override earlier ones, and flags override files. While --data.source is demo,
configs/demo.yaml lies beneath them all. Choose a class to see its flags: --method SimSiam --help.

  --config FILE         A YAML file whose keys are these flags. Shipped ones are under configs/.
  --callbacks+ CLASS    One more Lightning callback, as module.Class. A following
                        --callbacks.NAME VALUE sets its argument."""


def train(arguments: Sequence[str]) -> int:
    """Trains a run or prints the help, and returns the exit status.

    That is 0 when done or paused, 1 after a failure, and 128 + its number after a signal.
    """
    layers = read_arguments(arguments)  # the flags of each config file, and last the typed ones
    help_flags = {name for name in ("h", "help", "help_all") if layers[-1].pop(name, None)}
    # With `--method BYOL --help`, only the flags of that class are shown.
    chosen_roles = [flag for flag in CLASS_FLAGS if flag in layers[-1]]
    if help_flags and not chosen_roles and "help_all" not in help_flags:
        print(SHORT_HELP)
        return 0
    from fedssl.run.building import configure, make_run  # which loads torch, for seconds

    config = configure(layers)
    if "help_all" in help_flags:
        print(_INTRODUCTION, config.help(config.sections), sep="\n\n")
        return 0
    if help_flags:
        print(config.help(chosen_roles))
        return 0
    if config.resume:
        return _resume(config, layers)
    return make_run(config).train()


def _resume(config: "Config", layers: list[Layer]) -> int:
    """Resumes a training run, or one of `fedssl refit`, and returns the exit status."""
    from fedssl.models.own_encoder import supplying
    from fedssl.run.building import configure, make_run
    from fedssl.run.refitting import is_refit, resume_refit

    code = None
    if "encoder" in layers[-1] and config.origin.is_own:
        others = {flag: text for flag, text in layers[-1].items() if flag != "encoder"}
        # A distillation or a refit starts from a file, and --encoder then gives that file's code.
        if (as_stored := configure([*layers[:-1], others])).start:
            code, config = layers[-1]["encoder"], as_stored
    with supplying(code):
        if is_refit(config):
            resume_refit(config)
            return 0
        return make_run(config).train()
