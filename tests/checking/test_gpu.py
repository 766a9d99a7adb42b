"""On a machine with a GPU, all of `fedssl check` must pass."""

import pytest

from fedssl.cli import main
from fedssl.run.hardware import Hardware


@pytest.mark.slow
@pytest.mark.skipif(Hardware().device_type == "cpu", reason="needs a GPU")
def test_this_machines_gpu_passes_the_check():
    assert main(["check"]) == 0
