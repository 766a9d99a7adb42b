"""`--help`, which needs no torch, and `--help-all`."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from fedssl.cli.commands import PURPOSES

if TYPE_CHECKING:
    from fedssl.run.config import Config

ROLES = ("method", "adapter", "partition", "algorithm", "server", "compression")

SHORT = """\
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


def help_text(config: "Config") -> str:
    return f"{_INTRODUCTION}\n\n{flags_of(config.sections, config)}"


def flags_of(groups: Iterable[str], config: "Config") -> str:
    from fedssl.run import roles

    parts = []
    for name in groups:
        heading = f"{name}:"
        if name in roles.ROLES:
            choices = ", ".join([*roles.ROLES[name].built_in, "module.Class"])
            heading = f"{name}, for {config[name]}:\n  --{name} CLASS\n{' ' * 24}{choices}"
        sections = config.sections[name]
        parts.append("\n".join([heading, *(part.help().rstrip() for part in sections)]))
    return "\n\n".join(parts)
