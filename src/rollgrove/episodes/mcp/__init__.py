"""Tools from MCP (Model Context Protocol) servers. These modules need the `mcp` extra."""
