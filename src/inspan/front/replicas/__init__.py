"""The engines, which of them has each request, and what follows a breakdown."""
