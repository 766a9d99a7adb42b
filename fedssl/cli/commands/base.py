"""A command is a dataclass whose fields are its flags."""

import difflib
import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, ClassVar, Self

from fedssl.errors import UsageError
from fedssl.options.layers import Layer, read_arguments, split_paths, without
from fedssl.options.sections import Section
from fedssl.runtime.files import replacing


class Command:
    # Its arguments, as help shows them: RUN for one, [RUN] for at most one, RUN... for some.
    paths: ClassVar[str] = "RUN"
    # The starts of the flags of `train` that it takes too.
    shares: ClassVar[tuple[str, ...]] = ()
    # Those that it was given, as they were typed.
    shared_flags: list[str]
    # What it found, for the commands that are also functions.
    result: Any = None

    def run(self, paths: list[str], layers: list[Layer]) -> int | None:
        raise NotImplementedError

    def execute(self, paths: list[str], layers: list[Layer]) -> int:
        """Runs the command, and returns its exit status."""
        return self.run(paths, layers) or 0

    @classmethod
    def main(cls, arguments: Sequence[str]) -> int:
        paths, flags = split_paths(arguments)
        if read_arguments(flags)[-1].keys() & {"help", "h"}:
            shared = ", ".join(f"--{start}*" for start in cls.shares)
            more = [f"It also takes --config, and these flags of train: {shared}"] * bool(shared)
            purpose = (inspect.getdoc(cls) or "").partition("\n")[0]
            own = Section(cls).help().rstrip()
            print("\n\n".join(filter(None, [cls._usage(), purpose, own, *more])))
            return 0
        command, layers = cls.from_flags(paths, flags)
        return command.execute(paths, layers)

    @classmethod
    def from_flags(cls, paths: Sequence[str], flags: Sequence[str]) -> tuple[Self, list[Layer]]:
        """Returns the command that these flags describe, and the layers of train's among them."""
        layers, own, name = read_arguments(flags), Section(cls), f"fedssl {cls.__name__.lower()}"
        given = {f: own.convert(f, layers[-1].pop(f)) for f in own.flags if f in layers[-1]}
        for flag in [*layers[-1], *["config"] * (len(layers) > 1 and not cls.shares)]:
            if not flag.startswith(cls.shares):
                known = _flags_of_train(cls.shares) if cls.shares else []
                close = difflib.get_close_matches(flag, [*own.flags, *known], n=1)
                remedy = f"did you mean --{close[0]}?" if close else "--help lists its flags"
                raise UsageError(f"{name} has no option --{flag}; {remedy}")
        fewest = cls.paths[:1].isalpha()
        most = len(paths) if cls.paths.endswith("...") else bool(cls.paths)
        if not fewest <= len(paths) <= most:
            raise UsageError(f"{len(paths)} paths were given; {cls._usage()}")
        command = cls(**given)
        command.shared_flags = without(own.flags, flags)
        return command, layers

    @classmethod
    def _usage(cls) -> str:
        return " ".join(f"usage: fedssl {cls.__name__.lower()} {cls.paths} [flags]".split())


def _flags_of_train(starts: tuple[str, ...]) -> list[str]:
    from fedssl.run.parsing import parse

    return [flag for flag in parse([]).values() if flag.startswith(starts)]


@contextmanager
def output(path: Path) -> Iterator[BinaryIO]:
    """A file that the user asked for."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            yield file
    except OSError as error:
        raise UsageError(f"cannot write {path} ({error.strerror}): choose another place") from error


def write(path: Path, content: bytes) -> None:
    with output(path) as file:
        file.write(content)
