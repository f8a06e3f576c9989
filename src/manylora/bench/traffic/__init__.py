"""Workloads like a server's real traffic: uneven lengths, sampling, streaming and detokenizing."""
