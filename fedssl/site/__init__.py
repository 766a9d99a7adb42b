"""A client's own side of a round: what its hooks can reach, how it trains, and what it keeps.

Start with site.py. A visit is one client's part of a round: it receives weights, trains and
replies. A simulation runs all clients in turn on one working copy of the model, and a real site
does the same for its one client.
"""
