"""Settings: the engine's own, vLLM's arguments and flags, and the architectures that users
register.
"""
