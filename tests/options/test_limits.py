import math

import pytest

import fedssl
from fedssl.options.limits import Positive
from fedssl.options.sections import section


class Mine(fedssl.SimCLR):
    def __init__(self, pull: Positive[float] = 1.0, **kwargs):
        super().__init__(**kwargs)


@pytest.mark.parametrize(
    ("make", "line"),
    [
        (lambda: Mine(0), "--method.pull must be above 0, not 0"),
        (lambda: Mine(temperature=math.nan), "--method.temperature must be finite, above 0"),
        (lambda: Mine(momentum=1), "--momentum must be at least 0 and below 1"),
        (lambda: Mine(optimizer="sdg"), "--optimizer must be one of sgd, adam, adamw, lars"),
        (lambda: Mine(lars_trust=None), "--method.lars_trust cannot be None"),
        (lambda: fedssl.FedAdam(beta2=1), "--server.beta2 must be"),
        (lambda: fedssl.Views(grey=2), "--views.grey must be at least 0 and at most 1"),
        (lambda: fedssl.callbacks.KNN(every=0), "--eval_every must be at least 1"),
    ],
)
def test_a_type_refuses_a_value_under_the_name_of_its_flag(make, line):
    with pytest.raises(fedssl.UsageError, match=line):
        make()


def test_a_flag_has_the_limits_of_the_class_that_declares_it():
    class Own(Mine):
        def __init__(self, temperature=0.0, **kwargs):
            super().__init__(temperature=temperature or 0.1, **kwargs)

    assert section(Own).convert("temperature", "0") == 0
    with pytest.raises(fedssl.UsageError, match="--pull must be above 0"):
        section(Own).convert("pull", "0")
