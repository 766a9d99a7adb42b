"""How a task declares what a site may be asked, and how the site checks the arguments."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeVar

from fedssl.errors import UsageError
from fedssl.heads.sums import Sums

Split = Literal["train", "val", "test", "unlabelled"]
Answer = TypeVar("Answer", bound=Callable[..., Sums])

_SPLITS = "answers_for_splits"


class BadQuery(UsageError):
    """A site will not answer. The server is told the text, which names nothing of the site's."""


def query(*splits: Split) -> Callable[[Answer], Answer]:
    """Declares a task's method `(examples, given) -> sums` as one that the sites answer.

    Args:
        splits: The images that it is summed over; by default the labelled ones that are fitted.
            With several, each one's sums come under its name, as in `val/confusion`.
    """

    def declare(answer: Answer) -> Answer:
        setattr(answer, _SPLITS, splits or ("train",))
        return answer

    return declare


def splits_of(task: Any, name: str) -> tuple[Split, ...]:
    """Returns the splits that the task declared for this question, or refuses it."""
    if not (splits := getattr(getattr(type(task), name, None), _SPLITS, None)):
        raise BadQuery(f"its task declares no question {name!a}")
    return splits


def check_arguments(given: Sums, shapes: Mapping[str, str], sizes: Mapping[str, int]) -> None:
    """Refuses an argument that is not declared, is not finite, or has another shape.

    Args:
        shapes: A letter for each axis of each argument, as in `CD`.
        sizes: The lengths of the letters that the site knows. Any other may have any length.
    """
    for name, value in given.items():
        if name not in shapes:
            raise BadQuery(f"its task takes no argument {name!a} here")
        axes = zip(shapes[name], value.shape, strict=False)
        fits = value.ndim == len(shapes[name]) and all(sizes.get(a, n) == n for a, n in axes)
        if not (fits and value.isfinite().all()):
            raise BadQuery(f"the argument {name} has the wrong shape, or is not finite")
