"""Reading a machine from sysfs, /proc and its libraries, with no torch and no changes."""
