"""Measuring speed, quality and the machine."""
