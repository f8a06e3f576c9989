"""The benchmark harness.

A workload (`workloads.py`, named in `suites/`) runs on a system (`systems/`), and its figures go
into a record (`record.py`). Each mode of `manylora bench` is one way to do that: `offline.py`,
`traffic.py`, `online.py`, and the special measurements in `probes/`.
"""
