"""Starting processes, and the channels, heartbeats and handshakes between them."""
