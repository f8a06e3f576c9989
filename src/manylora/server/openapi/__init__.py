"""/openapi.json: FastAPI describes the requests, and this package the answers and the key."""
