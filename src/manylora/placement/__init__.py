"""Which replica takes a request. The router and data parallelism share this policy."""
