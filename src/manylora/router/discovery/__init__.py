"""Where the router finds its replicas."""
