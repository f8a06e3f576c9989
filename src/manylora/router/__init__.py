"""Sends each request to a replica that holds its adapter, as a proxy or as Envoy's picker."""
