"""All that fedssl knows of what its earlier releases stored. No other code knows of them.

Whatever is read from a run folder or a model's file passes through here, and comes out as today's
code expects it. If a new option's default is not what earlier runs did, raise `FORMAT_VERSION`,
and say in `run_options.py` what they did.

This package imports no torch and nothing else of `storage` but its table of metrics, so that any
part of fedssl may import it.
"""

from fedssl.storage.migrations.run_options import FORMAT_VERSION

__all__ = ["FORMAT_VERSION"]
