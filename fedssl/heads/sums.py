"""The types of what travels between the server and the sites while a head is fitted.

The server sends the name of a query and its arguments, and gets back the sum of all sites' answers.
Arguments and answers are both dictionaries of tensors.
"""

from collections.abc import Callable, Iterable

from torch import Tensor

Sums = dict[str, Tensor]
# Sends the named query to every site with these arguments, and returns the sum of their answers.
Ask = Callable[[str, Sums], Sums]


def with_arguments(ask: Ask, fixed_args: Sums) -> Ask:
    """Returns a version of `ask` that adds `fixed_args` to the arguments of every query."""
    return lambda name, args: ask(name, fixed_args | args)


def add_up(answers: Iterable[Sums]) -> Sums:
    """Returns the sum of the answers under each key, holding one answer in memory at a time."""
    total: Sums = {}
    for answer in answers:
        for key, value in answer.items():
            total[key] = total[key] + value if key in total else value
    return total
