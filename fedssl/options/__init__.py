"""How options are declared, read from flags and files, and read back from objects."""
