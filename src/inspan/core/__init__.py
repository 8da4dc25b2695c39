"""Settings, data types, errors, deadlines and message framing."""
