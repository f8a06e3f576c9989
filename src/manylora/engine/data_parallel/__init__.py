"""Data parallelism: replicas of the engine as Ray actors, behind the channel of a single engine.

Ray's driver is a child process, the coordinator. So Ray's settings, signal handlers and threads
stay out of the caller's process, and a local Ray ends when the caller does.
"""
