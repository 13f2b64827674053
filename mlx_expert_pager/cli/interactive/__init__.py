"""`mep chat` at a terminal."""
