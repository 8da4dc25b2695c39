"""The catalogue of causes, and readers of logs, sysfs and libraries."""
