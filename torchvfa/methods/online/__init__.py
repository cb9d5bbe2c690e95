"""Gradient TD methods, and the stability of linear TD."""
