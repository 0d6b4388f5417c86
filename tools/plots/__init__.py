"""Figures, drawn with Matplotlib and no display."""
