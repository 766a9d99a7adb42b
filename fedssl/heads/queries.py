"""Lets a task declare the queries that sites answer, and lets a site check their arguments.

A site does not trust the server. It runs only methods that its own copy of the task has marked with
`query`, and only on tensors whose names and shapes the task has declared.
"""

from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeVar

from fedssl.errors import UsageError
from fedssl.heads.sums import Sums

Split = Literal["train", "val", "test", "unlabelled"]
Answer = TypeVar("Answer", bound=Callable[..., Sums])

_SPLITS_ATTRIBUTE = "answers_for_splits"


class BadQuery(UsageError):
    """A site's refusal of a query. The server gets the message, so it must name no data."""


def query(*splits: Split) -> Callable[[Answer], Answer]:
    """Marks a method of a `Task` as a query that the sites answer.

    The method takes a chunk of `Examples` and the server's arguments, and returns a dictionary of
    tensors. `ask(name, args)` in `Task.fit` returns their sum over all chunks and sites.

    Args:
        splits: The images to sum over, out of `train`, `val`, `test` and `unlabelled`. The default
            is `train`, the labelled images that the head is fitted on. With several splits, each
            key of the result starts with its split, as in `val/confusion`.

    Example:
        >>> import fedssl
        >>> class Counting(fedssl.Task):
        ...     @fedssl.query("val", "test")
        ...     def labels(self, examples, args):
        ...         return {"counts": examples.truths.sum(dim=0)}
    """

    def declare(answer: Answer) -> Answer:
        setattr(answer, _SPLITS_ATTRIBUTE, splits or ("train",))
        return answer

    return declare


def declared_splits(task: Any, name: str) -> tuple[Split, ...]:
    """Returns the splits that the task's query of this name sums over.

    Raises:
        BadQuery: If the task has no method of that name that is marked with `query`.
    """
    method = getattr(type(task), name, None)
    splits = getattr(method, _SPLITS_ATTRIBUTE, None)
    if not splits:
        raise BadQuery(f"its task declares no query {name!a}")
    return splits


def check_arguments(args: Sums, shapes: Mapping[str, str], sizes: Mapping[str, int]) -> None:
    """Raises `BadQuery` for an argument that is not declared, is not finite, or has a wrong shape.

    Args:
        args: The tensors that the server sent.
        shapes: The shape of each allowed argument, with a letter for each axis. `"CD"` is a matrix,
            and `""` a scalar.
        sizes: The length that each letter stands for. An axis whose letter is not listed may have
            any length.
    """
    for name, value in args.items():
        if name not in shapes:
            raise BadQuery(f"its task takes no argument {name!a} here")
        letters = shapes[name]
        has_shape = value.ndim == len(letters) and all(
            sizes.get(letter, length) == length
            for letter, length in zip(letters, value.shape, strict=True)
        )
        if not (has_shape and value.isfinite().all()):
            raise BadQuery(f"the argument {name} has the wrong shape, or is not finite")
