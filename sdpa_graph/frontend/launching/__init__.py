"""Binding buffers to a built plan, checking them, and launching it."""
