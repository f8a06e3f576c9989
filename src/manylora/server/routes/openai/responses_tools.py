"""The Responses API's kinds of tool, each shown to the model as a plain function."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from manylora.errors import RequestError
from manylora.server.routes import hosted
from manylora.server.routes.blocks import member
from manylora.server.routes.schemas import MAX_TOOLS, Object

CUSTOM_INPUT = "input"
"""The one argument of the function that stands for a custom tool."""
SEARCH = "tool_search"

_MAX_NAMESPACE_LENGTH = 256
_NOT_FOR_THE_MODEL = ("type", "format", "execution", "defer_loading")


class ClientTool(NamedTuple):
    kind: str
    """Its type: function, custom or tool_search."""
    name: str
    namespace: str | None
    definition: Object


class Toolbox:
    """A request's tools that the client runs, by the names that the model knows them by."""

    def __init__(self, tools: Iterable[Any]) -> None:
        self.tools: dict[str, ClientTool] = {}
        self._left_out: list[str] = []
        self.listed = self.add(tools)
        """The definitions that the prompt opens with."""

    def add(self, tools: Iterable[Any]) -> list[Object]:
        """Make these tools callable, and return their definitions."""
        definitions = []
        for tool in tools:
            if member(tool, "type", str, "tools") != "namespace":
                definitions += self._add_one(tool, None, None)
                continue
            namespace = member(tool, "name", str, "tools")
            if len(namespace) > _MAX_NAMESPACE_LENGTH:  # each of its tools repeats it
                raise RequestError(
                    f"A namespace's name has over {_MAX_NAMESPACE_LENGTH} characters; shorten it.",
                    "tools",
                )
            about = tool.get("description")
            for inner in member(tool, "tools", list, "tools"):
                definitions += self._add_one(inner, namespace, about)
                about = None  # said once, with the first of its tools
        return definitions

    def choice(self, choice: str | Object) -> str | Object:
        """`tool_choice`, as Chat Completions has it."""
        if choice == "required" and self._left_out and not self.tools:
            raise hosted.cannot_force(self._left_out[0])
        if isinstance(choice, str):
            return choice
        if choice.get("type") != "allowed_tools":
            chosen = self._chosen(choice)
            if not chosen:
                raise hosted.cannot_force(choice["type"])
            if len(chosen) == 1:
                return chosen[0]
            return _allowed("required", chosen)
        given = member(choice, "tools", list, "tool_choice")
        chosen = [each for tool in given for each in self._chosen(tool)]
        if given and not chosen and choice.get("mode") == "required":
            raise hosted.cannot_force(given[0]["type"])
        return _allowed(choice.get("mode"), chosen)

    def _chosen(self, choice: Any) -> list[Object]:
        kind = member(choice, "type", str, "tool_choice")
        if kind == SEARCH and SEARCH in self.tools:
            names = [SEARCH]
        elif hosted.is_hosted(kind):
            names = []
        elif kind == "namespace":
            namespace = member(choice, "name", str, "tool_choice")
            names = [name for name, tool in self.tools.items() if tool.namespace == namespace]
            names = names or [namespace]
        else:
            names = [flat_name(choice.get("namespace"), member(choice, "name", str, "tool_choice"))]
        return [{"type": "function", "function": {"name": name}} for name in names]

    def _add_one(self, tool: Any, namespace: str | None, about: Any) -> list[Object]:
        kind = member(tool, "type", str, "tools")
        if kind == SEARCH and tool.get("execution") == "client":
            name = SEARCH
        elif kind in ("function", "custom"):
            name = member(tool, "name", str, "tools")
        else:
            hosted.leave_out(kind)
            self._left_out.append(kind)
            return []
        flat = flat_name(namespace, name)
        function = {key: value for key, value in tool.items() if key not in _NOT_FOR_THE_MODEL}
        function["name"] = flat
        if about:
            function["description"] = f"{about}\n\n{function.get('description') or ''}".rstrip()
        if kind == "custom":
            function["parameters"] = _custom_parameters(tool.get("format"))
        added = ClientTool(kind, name, namespace, {"type": "function", "function": function})
        if self.tools.get(flat, added)[:3] != added[:3]:
            raise RequestError(
                f"Two tools would both be named {flat[:100]!r}; rename one.", "tools"
            )
        self.tools[flat] = added
        if len(self.tools) > MAX_TOOLS:
            raise RequestError(f"There are over {MAX_TOOLS} tools; send fewer.", "tools")
        return [added.definition]


def flat_name(namespace: Any, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


def _custom_parameters(format: Any) -> Object:
    description = "The tool's input, as free text."
    if isinstance(format, dict) and format.get("type") == "grammar":
        syntax = member(format, "syntax", str, "tools")
        definition = member(format, "definition", str, "tools")
        description = f"The tool's input, which must match this {syntax} grammar:\n{definition}"
    text = {"type": "string", "description": description}
    return {"type": "object", "properties": {CUSTOM_INPUT: text}, "required": [CUSTOM_INPUT]}


def _allowed(mode: Any, tools: list[Object]) -> Object:
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}
