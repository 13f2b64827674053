"""The commands. Each imports what it needs when it runs, so that `mep --help` loads no MLX."""
