"""Errors that the command line reports in one line."""


class UsageError(ValueError):
    """A mistake of the user's. The message names the flag or file, and the remedy."""


class Diverged(FloatingPointError):
    """Training produced weights that are not finite."""
