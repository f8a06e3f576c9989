"""The engine's settings, vLLM's arguments and flags, and the architectures that users register."""
