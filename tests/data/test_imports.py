"""A script may import the data package before anything else of fedssl."""

import subprocess
from pathlib import Path

_AFRESH = """
import sys
for name in [name for name in sys.modules if name.partition(".")[0] == "fedssl"]:
    del sys.modules[name]
import fedssl.data
"""


def test_the_data_package_can_be_imported_first(warm_python):
    Path("script.py").write_text(_AFRESH)
    result = subprocess.run([warm_python, "script.py"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
