"""Recovers the scales by which AWQ or SmoothQuant changed a base, from the model that it was made
from.
"""
