"""All that fedssl knows of what its earlier releases stored. No other code knows of them.

Whatever is read from a run folder or a model's file passes through here, and comes out as today's
code expects it. If a new option's default is not what earlier runs did, raise `FORMAT_VERSION`,
and say in `run_options.py` what they did.

- `run_options.py` upgrades a run's options, and `resuming.py` lets the run go on.
- `splits.py` reads its data as it was read then.
- `comparing.py` makes its results comparable with those of newer runs.
- `model_files.py` has the history of the encoder's and the classifier's files.

Any part of fedssl may import this package, so what it needs of `data` and `models` it imports only
within its functions.
"""

from fedssl.storage.migrations.run_options import FORMAT_VERSION

__all__ = ["FORMAT_VERSION"]
