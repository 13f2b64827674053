"""Which task a prompt asks for: ridge regression over its words and their letter sequences.

It is fitted on first use to the model-written prompts in prompts/, so there are no weights to ship
and it serves every model alike.
"""

import re
import unicodedata
from collections import Counter
from functools import cache
from importlib.resources import files

import numpy as np

from ..errors import UsageError

GENERAL = "general"
TASKS = ("code", "math", "creative", "knowledge", "multilingual", "tools", GENERAL)
RIDGE = 0.3
SURE = 0.2  # The least score, of about 1 for a textbook case, that counts as a task.
FOLLOW_UP_WORDS = 12
_EDGE = 400  # Characters read at each end: the request is seldom in the middle of pasted text.
_WORD = re.compile(r"[^\W\d]+|\d+|[^\w\s]")
_FOLLOW_UP = re.compile(
    r"^(now|and|also|but|then|ok(ay)?|so|why|again|more|shorter|longer|continue|go on|another)\b"
    r"|\b(it|that|this one|them|the same|instead)\b"
)


def check_task(task: str | None) -> str | None:
    """A task's name as it is stored, or None for one that the classifier is to choose."""
    if task is None or str(task).lower() == "auto":
        return None
    if not isinstance(task, str) or not re.fullmatch(r"\w[\w-]{0,39}", task):
        raise UsageError(f"{task!r} can't name a task. Use up to 40 letters, digits, - and _.")
    return task.lower()


def examples(task: str) -> list[str]:
    text = files(__package__).joinpath("prompts", f"{task}.txt").read_text(encoding="utf-8")
    return [line.replace("\\n", "\n") for line in text.splitlines()]


def classify(prompt: str, previous: str | None = None) -> str:
    """The prompt's task. A follow-up such as "now make it shorter" keeps the `previous` one."""
    text = prompt.strip().lower()
    if len(text) > 2 * _EDGE:
        text = f"{text[:_EDGE]} {text[-_EDGE:]}"
    if _other_script(text):
        return "multilingual"
    scores = _model().scores(text)
    best = int(scores.argmax())
    follows = len(text.split()) <= FOLLOW_UP_WORDS and _FOLLOW_UP.search(text)
    if previous and follows and (scores[best] < 2.5 * SURE or TASKS[best] == GENERAL):
        return previous
    return TASKS[best] if scores[best] >= SURE else GENERAL


def _other_script(text: str) -> bool:
    letters = [c for c in text if c.isalpha()]
    other = [c for c in letters if not c.isascii() and "LATIN" not in unicodedata.name(c, "")]
    return len(other) > 1 and len(other) > 0.3 * len(letters)


def _features(text: str) -> set[str]:
    words = ["0" if word.isdigit() else word for word in _WORD.findall(text)]
    found = {f"={word}" for word in words}
    found.update(f"{a} {b}" for a, b in zip(["^", *words], words))
    for word in words:
        # Pieces of words survive misspelling, and tell languages apart.
        marked = f"<{word}>"
        for size in (2, 3, 4):
            found.update(marked[i : i + size] for i in range(len(marked) - size + 1))
    return found


class _Model:
    def __init__(self) -> None:
        labelled = [
            (t, _features(p.lower())) for t, task in enumerate(TASKS) for p in examples(task)
        ]
        frequency = Counter(feature for _, features in labelled for feature in features)
        self._column = {feature: i for i, feature in enumerate(sorted(frequency))}
        self._rarity = np.log(len(labelled) / np.array([frequency[f] for f in self._column]))
        self._rarity[[i for f, i in self._column.items() if f[0] == "="]] *= 2
        vectors = [self._vector(features) for _, features in labelled]
        rows = np.repeat(np.arange(len(vectors)), [len(columns) for columns, _ in vectors])
        columns, values = (np.concatenate(part) for part in zip(*vectors))
        size = len(self._column)

        def spread(dual: np.ndarray) -> np.ndarray:
            return np.bincount(columns, values * dual[rows], size)

        # Conjugate gradients on the dual problem, which needs no matrix to be held.
        weights = []
        for task in range(len(TASKS)):
            residual = np.array([float(label == task) for label, _ in labelled])
            dual, direction = np.zeros(len(labelled)), residual.copy()
            while (error := residual @ residual) > 1e-4:
                image = np.bincount(rows, values * spread(direction)[columns]) + RIDGE * direction
                step = error / (direction @ image)
                dual += step * direction
                residual -= step * image
                direction = residual + direction * (residual @ residual) / error
            weights.append(spread(dual))
        self._weights = np.array(weights, np.float32).T

    def _vector(self, features: set[str]) -> tuple[np.ndarray, np.ndarray]:
        columns = np.array(sorted(self._column[f] for f in features if f in self._column), int)
        values = self._rarity[columns]
        return columns, values / (np.linalg.norm(values) or 1)

    def scores(self, text: str) -> np.ndarray:
        columns, values = self._vector(_features(text))
        return values @ self._weights[columns]


@cache
def _model() -> _Model:
    return _Model()
