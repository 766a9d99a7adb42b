"""How options are declared, read from flags and files, and read back from objects.

An option is a typed argument of a constructor, and its flag is the name under which the command
line and config files set it.

- `layers.py` reads flags and YAML files as text.
- `sections.py` finds the options of a class, and converts text to their types.
- `limits.py` and `marks.py` hold what a type can say besides: the values that the option takes,
  where it applies and what it needs.
- `declaring.py` lets an object remember its arguments, so that a run from Python can store them.
- `user_code.py` imports the classes and functions that flags name.
"""
