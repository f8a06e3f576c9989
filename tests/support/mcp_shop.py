"""An MCP server on standard input and output, with one tool, which has no description."""

import json
import sys

PRICES = {"bolt": "90 cents", "nut": "15 pence"}
ITEM = "A piece of hardware."
_SCHEMA = {"type": "object", "properties": {"item": {"type": "string", "description": ITEM}}}


def _answer(method, params):
    if method == "initialize":
        about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "shop", "version": "1"}}
        return {"result": {"protocolVersion": params["protocolVersion"], **about}}
    if method == "tools/list":
        tool = {"name": "price", "inputSchema": _SCHEMA, "annotations": {"readOnlyHint": True}}
        return {"result": {"tools": [tool]}}
    if method == "tools/call":
        return {
            "result": {"content": [{"type": "text", "text": PRICES[params["arguments"]["item"]]}]}
        }
    return {"error": {"code": -32601, "message": "Method not found"}}


if __name__ == "__main__":
    for request in map(json.loads, sys.stdin):
        if "id" in request:
            answer = _answer(request["method"], request.get("params"))
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **answer}), flush=True)
