"""Showing pictures to a model. The tower is mlx-vlm's, and the language model stays mlx-lm's."""
