"""The commands. Each is a module or a folder, with `add_arguments` and `run`."""
