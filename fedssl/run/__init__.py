"""A run: from its flags to its objects, and from those to a trained run folder.

A call of `fedssl train` goes through these steps:

1. `building.configure` lays the user's flags over the defaults, and `parsing.parse` turns that
   text into a frozen, typed `Config`. `flags.py` says which flags there are.
2. `building.make_run` refuses the flags that do nothing (`idle.py`), and has `parts.py` make the
   method, the data and the rest.
3. `Run` has `resolving.resolve` fill in what was left automatic, stores the result, and trains.

A script makes the objects itself, and `from_python.py` finds the `Config` that describes them.
"""
