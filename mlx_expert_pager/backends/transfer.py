"""What passes between the device and the host at a paged layer: ids one way, slots the other."""

import mlx.core as mx
import numpy as np


class Transfer:
    """Through MLX, which copies nothing where host and device share their memory."""

    def receive(
        self, indices: mx.array, guess: mx.array | None, earlier: list[mx.array]
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """The values of the first two, good until the next call. `earlier` is computed as well."""
        if guess is not None and guess.dtype == mx.bfloat16:
            guess = guess.astype(mx.float32)  # numpy has no such type.
        mx.eval(indices, guess, earlier)
        return np.asarray(indices), None if guess is None else np.asarray(guess)

    def send(self, slots: list[int], shape: tuple[int, ...]) -> mx.array:
        """Good until the next call, so whatever reads it must be among the next `earlier`."""
        return mx.array(np.array(slots, np.uint32).reshape(shape))


def carries(transfer_class: type[Transfer]) -> bool:
    """Whether numbers come back as they were sent, also over earlier ones."""
    try:
        transfer = transfer_class()
        for slots in ([3, 1, 4, 1], [5, 9, 2, 6]):
            doubled = 2 * transfer.send(slots, (1, 4))
            ids, guessed = transfer.receive(doubled, doubled + 1, [])
            if guessed is None or not np.array_equal(ids.ravel() + 1, guessed.ravel()):
                return False
            if ids.ravel().tolist() != [2 * slot for slot in slots]:
                return False
    except Exception:  # Whatever went wrong, the fallback is the answer.
        return False
    return True
