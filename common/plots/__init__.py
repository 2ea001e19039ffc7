"""Figures and annotated pictures."""
