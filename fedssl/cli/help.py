"""`--help`, for the classes that the other flags have chosen."""

from fedssl.config.flags import Config
from fedssl.config.roles import ROLES

_INTRODUCTION = """\
usage: fedssl train [--config FILE]... [flags]

Later files override earlier ones, and flags override files. While --data.source is demo,
configs/demo.yaml lies beneath them all. Choose a class to see its flags: --method SimSiam --help.

  --config FILE         A YAML file whose keys are these flags. Shipped ones are under configs/.
  --callbacks+ CLASS    One more Lightning callback, as module.Class. A following
                        --callbacks.NAME VALUE sets its argument."""


def help_text(config: Config) -> str:
    parts = [_INTRODUCTION]
    for name, sections in config.sections.items():
        heading = f"{name}:"
        if name in ROLES:
            choices = ", ".join([*ROLES[name].built_in, "module.Class"])
            heading = f"{name}, for {config[name]}:\n  --{name} CLASS\n{' ' * 24}{choices}"
        parts.append("\n".join([heading, *(part.help().rstrip() for part in sections)]))
    return "\n\n".join(parts)
