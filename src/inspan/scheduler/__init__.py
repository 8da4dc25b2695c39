"""Who runs next and which cache pages they hold. Pure logic, no I/O."""
