"""`/map`: layers by experts."""

import numpy as np
from rich.text import Text

# In the order of Runtime.expert_map's numbers.
MARKS = (
    ("most used", "█", "red"),
    ("in memory", "▒", "yellow"),
    ("on disk", "·", "blue"),
    ("not downloaded", "~", "dim"),
    ("left out", " ", ""),
)


def draw_map(states: np.ndarray, width: int) -> Text:
    """Where experts outnumber columns, each row is sorted by state and then thinned."""
    text, columns = Text(), max(8, width - 5)
    squeezed = states.shape[1] > columns
    for layer, row in enumerate(states):
        if squeezed:
            row = np.sort(row)[np.linspace(0, len(row) - 1, columns).round().astype(int)]
        text.append(f"{layer:3} ", "dim")
        for state in row:
            text.append(*MARKS[state][1:])
        text.append("\n")
    for state, (name, mark, style) in enumerate(MARKS):
        if (count := np.count_nonzero(states == state)) or name != "left out":
            text.append(mark, style).append(f" {name} {count}  ")
    return text.append("(rows sorted to fit)" * squeezed, "dim")
