"""The same training with the images staying at each site, as a Flower app.

`fedssl.flower.server:app` and `fedssl.flower.relay:app` are its two halves.
`fedssl.flower.node:app` does a site's work without a resident worker.
"""
