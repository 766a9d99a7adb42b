"""Flower looks for the server's app in this folder."""

from fedssl.flower.server import app

__all__ = ["app"]
