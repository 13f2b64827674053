"""Who gets a slot. Integers only: no MLX, and nothing read but the built-in prompts."""
