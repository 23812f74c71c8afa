"""Takes the times and the memory."""
