"""From a name to a loaded model, and all that mep knows of mlx-lm's models at run time."""
