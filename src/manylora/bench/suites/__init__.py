"""The named workloads.

Published figures depend on them, so add a workload rather than change one.
"""
