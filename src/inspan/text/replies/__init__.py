"""Reading a model's reply as text, reasoning and tool calls, while it is being written."""
