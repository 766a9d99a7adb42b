"""Importing this takes a fifth off the time of the thousands of tiny runs that the tests make."""

import functools
import gc
from importlib import import_module

# By default Python looks for cycles after every 700 new objects, and torch makes millions.
gc.set_threshold(50_000, 20, 20)

# Each Trainer reads the metadata of every installed package, to look for plugins.
registry = import_module("lightning.fabric.utilities.registry")
registry.entry_points = functools.cache(registry.entry_points)

# Without a GPU, torch looks for NVIDIA's driver again whenever it is asked for one.
cuda = import_module("torch.cuda")
cuda._raw_device_count_nvml = functools.cache(cuda._raw_device_count_nvml)
