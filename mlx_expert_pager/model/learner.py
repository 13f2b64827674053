"""Learning which experts each task uses, from the passes that run."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from shard_tools.formats.counts import Counts

from ..placement.policy import Lru
from ..storage.profiles import Profiles

SAVE_TOKENS = 2048  # Learned between two saves of the profile.


class Learner:
    """Owns the name of the task being learned, and keeps the policy in step with the profile. Any
    thread may call it: it changes the policy under `lock`, which is the Runtime's."""

    def __init__(self, policy: Lru, profiles: Profiles, lock: "threading.RLock", learning: bool):
        self._policy, self._profiles, self._lock = policy, profiles, lock
        self._task, self._learning = "general", learning
        self.use_rates(profiles.rates())

    def expect(self, task: str | None, fixed: bool) -> None:
        with self._lock:
            self._task = task or "general"
            self._policy.expect(task, fixed)

    def pass_ended(self, tokens: int) -> None:
        with self._lock:
            if (uses := self._policy.tick(tokens)) is not None and self._learning:
                self._profiles.learn(self._task, uses, tokens)
                if self._profiles.unsaved_tokens >= SAVE_TOKENS:
                    self.save()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For the passes of every thread, so only one thread at a time may be in here."""
        learning, self._learning = self._learning, False
        try:
            yield
        finally:
            self._learning = learning

    @contextmanager
    def calibrating(self) -> Iterator[None]:
        """What is learned in here is also kept apart, as the profile that ships with shards."""
        self.save()
        self._profiles.calibrating = True
        try:
            yield
            self.save()
        finally:
            self._profiles.calibrating = False

    @property
    def profile(self) -> Counts:
        return self._profiles.counts

    def favourites(self) -> np.ndarray:
        """Whether the task at hand uses each expert more than most. A lone False without one."""
        rates = self._profiles.rates().get(self._policy.task or "", np.zeros(()))
        return rates > rates.mean()

    def use_rates(self, rates: dict[str, np.ndarray]) -> None:
        """Place experts by these profiles, until the model's own is next saved."""
        with self._lock:
            self._policy.set_profiles(rates)

    def save(self, vital: np.ndarray | None = None) -> None:
        self._profiles.save()
        if vital is not None:
            self._profiles.merge(Counts(self.profile.structure, vital=vital))
        self.use_rates(self._profiles.rates())
