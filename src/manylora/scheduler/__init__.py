"""Policy, without torch: what runs in each step, and who holds which memory."""
