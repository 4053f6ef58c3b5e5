"""Tests a converter on the cases that its schema allows, and records them for the table."""

from quantir.testing.verification import verify

__all__ = ["verify"]
