"""Which task a prompt asks for: ridge regression over its words and their letter sequences.

It serves every model alike. scripts/fit_classifier.py fits it to the model-written prompts in
prompts/, and must be run again when they or `features` change.
"""

import re
import unicodedata
import zlib
from functools import cache
from importlib.resources import files
from typing import NamedTuple

import numpy as np

from ..errors import UsageError

GENERAL = "general"
TASKS = ("code", "math", "creative", "knowledge", "multilingual", "tools", GENERAL)
WEIGHTS = files(__package__) / "classifier.npz"
SURE = 0.2  # The least score, of about 1 for a textbook case, that counts as a task.
FOLLOW_UP_WORDS = 12
_EDGE = 400  # Characters read at each end: the request is seldom in the middle of pasted text.
_WORD = re.compile(r"[^\W\d]+|\d+|[^\w\s]")
_FOLLOW_UP = re.compile(
    r"^(now|and|also|but|then|ok(ay)?|so|why|again|more|shorter|longer|continue|go on|another)\b"
    r"|\b(it|that|this one|them|the same|instead)\b"
)


class Model(NamedTuple):
    hashes: np.ndarray  # Of the features that it knows, ascending.
    rarity: np.ndarray  # Each one's value in a text that has it.
    weights: np.ndarray  # [features, tasks]

    def vector(self, text: str) -> tuple[np.ndarray, np.ndarray]:
        """The text's known features, by number, and their values. It has a length of one."""
        hashes = np.array(sorted(map(hashed, features(text))), np.uint32)
        rows = np.searchsorted(self.hashes, hashes).clip(max=len(self.hashes) - 1)
        rows = rows[self.hashes[rows] == hashes]
        values = self.rarity[rows].astype(float)
        return rows, values / (np.linalg.norm(values) or 1)

    def scores(self, text: str) -> np.ndarray:
        rows, values = self.vector(text)
        return values @ self.weights[rows]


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


def features(text: str) -> set[str]:
    """Words, which begin with "=", pairs of words, and pieces of words."""
    words = ["0" if word.isdigit() else word for word in _WORD.findall(text)]
    found = {f"={word}" for word in words}
    found.update(f"{a} {b}" for a, b in zip(["^", *words], words))
    for word in words:
        # Pieces of words survive misspelling, and tell languages apart.
        marked = f"<{word}>"
        for size in (2, 3, 4):
            found.update(marked[i : i + size] for i in range(len(marked) - size + 1))
    return found


def hashed(feature: str) -> int:
    return zlib.crc32(feature.encode(errors="surrogatepass"))


@cache
def _model() -> Model:
    with WEIGHTS.open("rb") as file, np.load(file) as arrays:
        return Model(**arrays)
