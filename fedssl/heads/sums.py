"""What travels between the server and the sites: a question's arguments, and sums as answers."""

from collections.abc import Callable, Iterable

from torch import Tensor

Sums = dict[str, Tensor]
# Puts the named question to every site with these arguments, and adds up their answers.
Ask = Callable[[str, Sums], Sums]


def with_arguments(ask: Ask, arguments: Sums) -> Ask:
    """Returns a way to ask that adds these arguments to every question."""
    return lambda question, given: ask(question, arguments | given)


def add_up(answers: Iterable[Sums]) -> Sums:
    """Returns the sum under each name. Only one answer is in memory at a time."""
    total: Sums = {}
    for answer in answers:
        total |= {name: total[name] + t if name in total else t for name, t in answer.items()}
    return total
