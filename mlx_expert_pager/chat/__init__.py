"""Messages, templates, reply parsers and grammars. Nothing here needs MLX."""
