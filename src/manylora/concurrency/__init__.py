"""Child processes, and threads that serve their callers in turn."""
