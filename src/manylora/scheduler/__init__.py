"""Decides what runs in each step and who holds which memory. It does not import torch."""
