"""Flower looks for the sites' app in this folder, and imports it for every message."""

from fedssl.flower.node import app

__all__ = ["app"]
