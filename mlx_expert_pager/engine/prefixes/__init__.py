"""What is kept of earlier prompts: in memory, on disk, and in a saved conversation."""
