"""Adapters on their way from files to the device: read, packed, kept on the host, and copied into
the arena.
"""
