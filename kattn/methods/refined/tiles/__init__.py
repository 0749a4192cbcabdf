"""Refined for a GPU: queries choose in tiles, every row and chunk goes at once, and no shape depends on a value."""
