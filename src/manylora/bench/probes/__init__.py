"""Measurements of one part of the system, which no workload's throughput or latency would show."""
