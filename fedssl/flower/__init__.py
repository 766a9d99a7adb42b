"""Deployments: the same training with the images staying at each site, over Flower.

Flower's SuperLink is the program at the server that sites connect to. A SuperNode is the program at
a site that calls out to it, and a grid is Flower's interface for sending messages to nodes.
`internals.py` lists all that this package uses of Flower beyond its public API.

A query travels through these files, from the server to a site:

1. `server.py` makes a run whose federation is a `Coordinator`.
2. `transport.py` turns each query into messages, masked ones by `masked_exchange.py`.
3. `link.py` sends them to the sites by name, waits for the replies, and tries again.
4. `grid_socket.py` and `run_grid.py` hand them to the SuperLink, which `superlink.py` serves.
5. At the site, `supernode.py` fetches each message and passes it to `executor.py`.
6. `node.py` holds it against the site's `policy.py`, computes the answer, masks it and logs it.

`kit.py` writes the folders from which the server and the sites start.
"""
