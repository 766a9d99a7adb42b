"""The subclasses that the docstrings of the hooks show must train, and not only be defined."""

import doctest
import inspect

import pytest
from helpers import SMALL, federation, identical, state, trainer

import fedssl
from fedssl.federation import Uploads

OPTIONS = {fedssl.Average: "algorithm", fedssl.Server: "server", fedssl.Compression: "compression"}
DOCUMENTED = [fedssl.Round, fedssl.Site, fedssl.Message, fedssl.Update, Uploads, fedssl.UpdateStep]


@pytest.mark.parametrize("documented", [*OPTIONS, *DOCUMENTED], ids=lambda cls: cls.__name__)
def test_the_subclass_in_the_docstring_trains(data, documented):
    defined = {"__name__": "example"}
    for example in doctest.DocTestParser().get_examples(inspect.getdoc(documented)):
        exec(example.source, defined)
    ((option, cls),) = [
        (option, value)
        for value in defined.values()
        for base, option in OPTIONS.items()
        if isinstance(value, type) and issubclass(value, base)
    ]
    method = fedssl.SimCLR(**SMALL | {"encoder": "tiny_cnn"})
    chosen = cls(lr=0.001) if option == "server" else cls()
    module = federation(data, method, local_steps=1, **{option: chosen})
    before = state(module)
    trainer(2).fit(module)
    assert not identical(state(module), before)
