"""The same training with the images staying at each site, over Flower's Fleet API.

A kit runs `hub.py` and `server.py` at the server, and `client.py` at each site. On a Flower that
is already there, `fedssl.flower.server:app` and `fedssl.flower.node:app` are an app's two halves.
"""
