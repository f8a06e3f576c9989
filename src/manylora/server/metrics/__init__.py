"""What GET /metrics reports about the engine, its adapters and its tenants."""

from manylora.server.metrics.engine import Metrics

__all__ = ["Metrics"]
