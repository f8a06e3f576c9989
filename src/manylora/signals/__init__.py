"""What a process tells its operator, besides metrics: its log, its progress and its traces."""
