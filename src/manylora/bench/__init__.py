"""Benchmarks: named workloads on an engine and its peers, and a load generator for any
OpenAI-compatible server.
"""
