"""(layer, expert) to bytes: local files, the store of fetched experts, the hub. No MLX."""
