"""Carries queries from the server to the sites and answers back, and protects them on the way.

A query is anything that the server asks of the sites, such as an update after training. The server
puts every query through `Sites` (sites.py). That takes each answer through the steps (steps/) that
the run's `Protection` chooses, over a transport: `Simulator` within one process, or Flower between
machines.
"""
