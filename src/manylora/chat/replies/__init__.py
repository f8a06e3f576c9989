"""A model's reply as reasoning, content and tool calls: the formats, how they are read, and how
they are enforced.
"""
