"""Finding the cause in a log, or in a bug report that holds one."""
