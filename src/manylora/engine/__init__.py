"""The loop in which the scheduler and the runner meet, and the processes that run it."""
