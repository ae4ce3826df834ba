"""Packed weights: their formats, the layers that hold them, and how they are chosen and rounded."""
