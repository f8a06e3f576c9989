"""The router as Envoy's endpoint picker."""
