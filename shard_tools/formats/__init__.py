"""What is stored, and how: catalogs, manifests, safetensors headers and profiles."""
