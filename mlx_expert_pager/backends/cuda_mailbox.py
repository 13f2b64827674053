"""A decode step's transfer on CUDA, through memory that stays on the host.

MLX hands small arrays over in managed memory, whose pages then fault back and forth at every
layer.
"""

import contextlib
from ctypes import c_size_t, c_uint64

import mlx.core as mx
import numpy as np

from ..errors import PagerError
from .cuda_driver import Pinned, driver
from .transfer import Transfer

MAX_IDS, MAX_GUESS = 256, 2048
PAGE = 65536
_PREFERRED_LOCATION, _ACCESSED_BY, _DEVICE, _HOST = 3, 5, 1, 2

# The box holds two counts, the ids and the guess. Counts as template arguments would mean
# compiling again for each short prompt.
_POST = f"""
auto box = reinterpret_cast<unsigned int*>(address[0]);
auto scores = reinterpret_cast<float*>(box + 2 + {MAX_IDS});
const unsigned int ids = box[0], guesses = box[1];
for (int i = threadIdx.x; i < ids; i += blockDim.x) box[2 + i] = indices[i];
for (int i = threadIdx.x; i < guesses; i += blockDim.x) scores[i] = static_cast<float>(guess[i]);
"""


class Mailbox(Transfer):
    """Owns one buffer for each direction. Only the thread that runs the model uses it."""

    def __init__(self) -> None:
        self._pinned = Pinned(4 * (2 + MAX_IDS + MAX_GUESS))
        self._box = self._pinned.view.cast("I")
        self._ids = np.frombuffer(self._box[2 : 2 + MAX_IDS], np.uint32)
        self._guess = np.frombuffer(self._box[2 + MAX_IDS :], np.float32)
        self._address = mx.array([self._pinned.address], mx.uint64)
        inputs = ["address", "indices", "guess"]
        self._post = mx.fast.cuda_kernel("mep_post", inputs, ["posted"], _POST)

        # Made on the host, so it is managed memory. One page of it is told to stay there.
        self._outbox = mx.array(np.zeros(2 * PAGE // 4, np.uint32))
        slots = np.frombuffer(memoryview(self._outbox), np.uint32)
        self._start = -slots.ctypes.data % PAGE // 4
        self._slots = slots[self._start :]
        self._views: dict[tuple[int, ...], mx.array] = {}
        # Where managed memory can't be advised, as under WSL, it is on the host already.
        with contextlib.suppress(PagerError, AttributeError):
            for advice, place in ((_PREFERRED_LOCATION, _HOST), (_ACCESSED_BY, _DEVICE)):
                page = c_uint64(self._slots.ctypes.data), c_size_t(PAGE)
                driver().call("cuMemAdvise_v2", *page, advice, c_uint64(place))

    def receive(
        self, indices: mx.array, guess: mx.array | None, earlier: list[mx.array]
    ) -> tuple[np.ndarray, np.ndarray | None]:
        count, guesses = indices.size, 0 if guess is None else guess.size
        if count > MAX_IDS or guesses > MAX_GUESS:
            return super().receive(indices, guess, earlier)
        self._box[0], self._box[1] = count, guesses
        posted = self._post(
            inputs=[self._address, indices, indices if guess is None else guess],
            output_shapes=[(1,)],
            output_dtypes=[mx.uint32],
            grid=(128, 1, 1),
            threadgroup=(128, 1, 1),
        )
        mx.eval(posted, earlier)
        return self._ids[:count], None if guess is None else self._guess[:guesses]

    def send(self, slots: list[int], shape: tuple[int, ...]) -> mx.array:
        if len(slots) > MAX_IDS:
            return super().send(slots, shape)
        self._slots[: len(slots)] = slots
        view = self._views.get(shape)
        if view is None:
            view = self._outbox[self._start : self._start + len(slots)].reshape(shape)
            mx.eval(view)
            self._views[shape] = view
        return view
