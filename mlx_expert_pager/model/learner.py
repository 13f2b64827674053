"""Keeping the policy and the model's profile in step: one learns from the passes that run, and the
other stores it."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from shard_tools.formats.counts import Counts, Weights

from ..placement.classifier import GENERAL
from ..placement.policy import LearnedPolicy, Lru
from ..placement.predictor import BLOCK, Predictor
from ..storage.profiles import Profiles

SAVE_TOKENS = 2048  # Learned between two saves of the profile.


class Learner:
    """Owns the name of the task being counted. Any thread may call it: it changes the policy under
    `lock`, which is the Runtime's. With plain LRU it learns nothing."""

    def __init__(self, policy: Lru, profiles: Profiles, lock: "threading.RLock", saving: bool):
        """Without `saving`, the score still learns, but the profile is left alone."""
        self._policy, self.profiles, self._lock = policy, profiles, lock
        self._learned = policy if isinstance(policy, LearnedPolicy) else None
        self._saving, self._paused = saving, False
        self._task: str | None = None
        self._calibrated: Predictor | None = None  # While calibrating.
        if self._learned and not profiles.read_weights(self._learned.predictor.weights):
            self._learned.predictor.reset(profiles.counts.popularity())
        self.use_rates(profiles.rates())

    def expect(self, task: str | None) -> None:
        with self._lock:
            if task and task != self._task:
                self._task = task
                if self._learned:
                    self._learned.expect(self._rates.get(task))

    def use_rates(self, rates: dict[str, np.ndarray]) -> None:
        """Prefetch by these tasks' rates of use, until the profile is next saved."""
        with self._lock:
            self._rates = rates
            if self._learned and rates:
                mean = np.mean(list(rates.values()), axis=0)
                self._learned.expect(rates.get(self._task or "", mean))

    def use_weights(self, weights: Weights | None) -> None:
        """For benchmarks, which learn from traces."""
        with self._lock:
            if self._learned and weights:
                self._learned.predictor.take(weights)

    def pass_ended(self, tokens: int) -> None:
        with self._lock:
            keys = self._policy.tick(tokens, learn=not self._paused)
            if keys is None or self._paused or not (self._learned and self._saving):
                return
            uses = np.bincount(keys.ravel(), minlength=self._learned.prior.size)
            self.profiles.learn(self._task or GENERAL, uses, tokens)
            if self._calibrated:
                self._calibrated.study(keys)
                self._learned.predictor.catch_up()

    def work_while_idle(self) -> bool:
        """A few milliseconds of learning from what is left of a prompt. False once that is done,
        and the profile is saved if it is due."""
        with self._lock:
            if self._learned and all(self._learned.predictor.train() for _ in range(BLOCK)):
                return True
            if self.profiles.unsaved_tokens >= SAVE_TOKENS:
                self.save()
            return False

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For the passes of every thread, so only one thread at a time may be in here."""
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = before

    @contextmanager
    def calibrating(self) -> Iterator[None]:
        """What is learned in here is also kept apart, as the profile that ships with shards. That
        one has weights of its own, which no private use has trained."""
        self.save()
        if self._learned:
            predictor = self._learned.predictor.untrained()
            self.profiles.read_calibrated_weights(predictor.weights)
            self._calibrated = predictor
        try:
            yield
            self.save()
        finally:
            self._calibrated = None

    @property
    def profile(self) -> Counts:
        return self.profiles.counts

    def favourites(self) -> np.ndarray:
        """Whether the task at hand uses each expert more than most. A lone False without one."""
        rates = self._rates.get(self._task or "", np.zeros(()))
        return rates > rates.mean()

    def save(self, measured: Counts | None = None) -> None:
        """With what calibration has `measured` beside the counts."""
        with self._lock:
            ours = self._learned.predictor.weights if self._learned else None
            calibrated = self._calibrated.weights if self._calibrated else None
            self.profiles.save(ours, calibrated)
            if measured:
                self.profiles.merge(measured, ours, calibrated)
            self._rates = self.profiles.rates()
