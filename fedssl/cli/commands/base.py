"""The base of every command but `train`. A command is a dataclass whose fields are its flags."""

import difflib
import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, ClassVar, Self

from fedssl.errors import UsageError
from fedssl.options.layers import Layer, read_arguments, split_paths, without
from fedssl.options.marks import spelled
from fedssl.options.sections import Section
from fedssl.runtime.files import replacing


class Command:
    """A subcommand of `fedssl`. Subclasses are dataclasses that override `run`.

    The first line of a subclass's docstring is its purpose in `--help`, and its `Args:` are the
    help of its flags.

    Attributes:
        paths: The paths that it takes, as its usage line shows them: "RUN" for one, "[RUN]" for
            one or none, "RUN..." for one or more, and "" for none.
        shares: The beginnings of the flags that it shares with `train`, such as "data.". If there
            are any, it also takes `--config`.
        shared_flags: The shared flags that it was given, each as `--flag=value`.
        result: What it found, for the commands that are also functions.
    """

    paths: ClassVar[str] = "RUN"
    shares: ClassVar[tuple[str, ...]] = ()
    shared_flags: list[str]
    result: Any = None

    def run(self, paths: list[str], layers: list[Layer]) -> int | None:
        """Does the command's work, and returns its exit status or None for 0.

        Args:
            paths: The arguments that belong to no flag.
            layers: The config files, and last the typed flags that it shares with `train`.
        """
        raise NotImplementedError

    def execute(self, paths: list[str], layers: list[Layer]) -> int:
        """Runs the command, and returns its exit status."""
        return self.run(paths, layers) or 0

    @classmethod
    def main(cls, arguments: Sequence[str]) -> int:
        """Runs the command with these arguments, or prints its help. Returns the exit status."""
        paths, flags = split_paths(arguments)
        layers = read_arguments(flags)
        if layers[-1].keys() & {"help", "h"}:
            print(cls._help())
            return 0
        command, shared_layers = cls.from_layers(paths, flags, layers)
        return command.execute(paths, shared_layers)

    @classmethod
    def from_layers(
        cls, paths: Sequence[str], flags: Sequence[str], layers: list[Layer]
    ) -> tuple[Self, list[Layer]]:
        """Returns the command that some flags describe, and their layers without its own flags.

        Args:
            paths: The arguments that belong to no flag.
            flags: The other arguments, as they were typed.
            layers: What `read_arguments` made of those.
        """
        own, (*files, typed) = Section(cls), layers
        given = {flag: own.convert(flag, typed[flag]) for flag in own.flags if flag in typed}
        shared = {flag: text for flag, text in typed.items() if flag not in given}
        for flag in shared:
            if not flag.startswith(cls.shares):
                raise UsageError(cls._unknown_flag_error(flag, own))
        if files and not cls.shares:
            raise UsageError(cls._unknown_flag_error("config", own))
        fewest = 1 if cls.paths[:1].isalpha() else 0
        most = len(paths) if cls.paths.endswith("...") else min(len(cls.paths), 1)
        if not fewest <= len(paths) <= most:
            raise UsageError(f"{len(paths)} paths were given; {cls._usage()}")
        _check_needs(own, given)
        command = cls(**given)
        command.shared_flags = without(own.flags, flags)
        return command, [*files, shared]

    @classmethod
    def _usage(cls) -> str:
        return " ".join(f"usage: fedssl {cls.__name__.lower()} {cls.paths} [flags]".split())

    @classmethod
    def _help(cls) -> str:
        purpose = (inspect.getdoc(cls) or "").partition("\n")[0]
        paragraphs = [cls._usage(), purpose, Section(cls).help()]
        if cls.shares:
            shared = ", ".join(f"--{start}*" for start in cls.shares)
            paragraphs.append(f"It also takes --config, and these flags of train: {shared}")
        return "\n\n".join(filter(None, paragraphs))

    @classmethod
    def _unknown_flag_error(cls, flag: str, own: Section) -> str:
        known = own.flags
        if cls.shares:
            from fedssl.run.flags import default_options  # which loads torch

            known += [other for other in default_options() if other.startswith(cls.shares)]
        close = difflib.get_close_matches(flag, known, n=1)
        remedy = f"did you mean --{close[0]}?" if close else "--help lists its flags"
        return f"fedssl {cls.__name__.lower()} has no option --{flag}; {remedy}"


@contextmanager
def open_output(path: Path) -> Iterator[BinaryIO]:
    """Opens a file that the user asked for. It appears only once the block has written it whole."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            yield file
    except OSError as error:
        raise UsageError(f"cannot write {path} ({error.strerror}): choose another place") from error


def write_output(path: Path, content: bytes) -> None:
    with open_output(path) as file:
        file.write(content)


def _check_needs(own: Section, given: Mapping[str, Any]) -> None:
    """Refuses a command's flag that does nothing, or only says so if its switch is given too."""
    values = own.defaults | dict(given)
    for flag in given:
        for need in own.options[flag].needs:
            if not need.is_met(values):
                line = f"--{flag} does nothing with --{need.switch} {spelled(values[need.switch])}"
                if need.switch not in given:
                    raise UsageError(f"{line}: change that, or drop it")
                print(f"{line}.")
