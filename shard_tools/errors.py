"""Errors whose message is fit to show a user."""

import errno


class ShardError(Exception):
    """A checkpoint can't be read, split or published. The message names the cause."""


class Damaged(ShardError):
    """Bytes differ from their checksum, or are missing."""


class Unreachable(ShardError):
    """The hub did not answer."""


class NoSpace(ShardError):
    """A disk has less room than is needed."""


class Locked(OSError):
    """Another process keeps a lock for longer than its work should take."""

    way_out = "Resume or stop that process, which may be a suspended mep."


def explain(error: OSError) -> str:
    """An operating system error as one sentence with a way out."""
    where = f" ({error.filename})" if error.filename else ""
    if isinstance(error, Locked):
        return f"{error.strerror}{where}. {error.way_out}"
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return f"The disk is full{where}. Free some space and run this again; it resumes."
    if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
        return f"{error.strerror}{where}. Check its permissions, or choose another place."
    if error.errno in (errno.ENOENT, errno.EIO, errno.ENXIO, errno.ENODEV):
        return f"{error.strerror}{where}. Check that the path exists and its drive is mounted."
    return f"{error.strerror or error}{where}. Try another path or disk."
