"""The formats in which models write tool calls, and how a chat template's format is found."""
