"""The command line. `main` picks the command, and turns a mistake into one line of error.

`train.py` has `fedssl train`, `commands/` has a file for each other command, and `functions.py`
offers some of them to Python. Nothing here loads torch before a command needs it.
"""

import sys
from collections.abc import Sequence

from fedssl.cli import commands
from fedssl.cli.train import SHORT_HELP, train
from fedssl.errors import UsageError
from fedssl.runtime.shortage import shortage
from fedssl.runtime.text import escape_what_cannot_be_shown, printable
from fedssl.version import __version__


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command in the arguments, and returns its exit status: 2 for a user's mistake."""
    name, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if name in ("-h", "--help", "--version"):
        print(__version__ if name == "--version" else SHORT_HELP)
        return 0
    escape_what_cannot_be_shown()
    try:
        if name == "--help-all":
            return train([name, *arguments])
        if name not in (known := ["train", *commands.PURPOSES]):
            raise UsageError(f"unknown command {name!r}: use one of {', '.join(known)}")
        return train(arguments) if name == "train" else commands.command(name).main(arguments)
    except UsageError as error:
        print("error:", *printable(error).split(), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("Interrupted. Run the same command to go on.", file=sys.stderr)
        return 130
    except Exception as error:
        if (line := shortage(error)) is None:
            raise
        print("error:", printable(line), file=sys.stderr)
        return 1
