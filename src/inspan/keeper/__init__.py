"""Memory as file descriptors, and the process that holds them while workers come and go."""
