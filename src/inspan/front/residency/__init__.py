"""Which of a server's models are loaded, and how they share the devices."""
