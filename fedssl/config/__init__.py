"""From flags and files to objects, for the command line, Flower and the contract test."""
