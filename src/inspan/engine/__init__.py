"""The process that schedules steps and watches the worker."""
