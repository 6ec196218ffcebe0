"""Turning an MCP server's tools and results into what the model reads. A change to these texts changes training."""

import json
from typing import Any

from mcp import types


class ToolError(Exception):
    """An error with which a tool has answered a call."""


def tool_schema(tool: types.Tool) -> dict[str, Any]:
    """Return the tool's schema for a chat template. Many templates need a description and properties, even if empty."""
    parameters = dict(tool.input_schema)
    parameters.setdefault("properties", {})
    function = {"name": tool.name, "description": (tool.description or "").strip(), "parameters": parameters}
    return {"type": "function", "function": function}


def result_text(result: types.CallToolResult) -> str:
    """Return a result's content, one part on each line. Its structured content is used only if it has no text."""
    lines = [_content_text(part) for part in result.content]
    has_text = any(isinstance(part, types.TextContent) for part in result.content)
    if result.structured_content is not None and not has_text:
        lines.append(json.dumps(result.structured_content, ensure_ascii=False))
    return "\n".join(lines)


def _content_text(part: types.ContentBlock) -> str:
    match part:
        case types.TextContent():
            return part.text
        case types.EmbeddedResource(resource=types.TextResourceContents() as resource):
            return resource.text
        case types.EmbeddedResource():
            return f"[binary resource {part.resource.uri}, not shown]"
        case types.ResourceLink():
            return f"[link to {part.uri}]"
        case _:
            return f"[{part.mime_type}, not shown]"
