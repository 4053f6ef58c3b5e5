"""Draws a graph as one self-contained HTML page."""

from quantir.viewer.page import render_page

__all__ = ["render_page"]
