"""The backend for lm-eval, and the table of several adapters that `manylora eval` prints."""
