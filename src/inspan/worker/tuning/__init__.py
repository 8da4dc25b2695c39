"""The process behind `inspan bench --tune`."""
