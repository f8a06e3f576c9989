"""What must outlive a process: names, versions, aliases, usage and the audit trail.

Only `database`, `schema`, `rows` and `location` import SQLAlchemy, which `LLM` never loads.
"""
