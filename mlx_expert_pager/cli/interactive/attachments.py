"""Pictures in the chat: paths as terminals write them when a file is dragged in."""

import os
import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

from ...errors import UsageError
from ...pictures import SUFFIXES, Picture

_START = r"(?:~?/|\.\.?/|file://)"
_END = f"(?:{'|'.join(map(re.escape, SUFFIXES))})"
# In quotes, with backslashes before its spaces, or with plain spaces. Only ASCII spaces part words:
# the name of a Mac's screenshot has a narrow one, which is not escaped.
_PATH = re.compile(
    rf"""(?<![^ \t\n])(?=(?P<all>(?P<quote>['"]?){_START}[^\n]{{0,1024}}?{_END}(?P=quote))"""
    r"(?:[ \t\n]|[?!,;:.](?![^ \t\n])|$))",
    re.IGNORECASE,
)


def typed_path(text: str) -> Path:
    """Without the quotes or backslashes that a terminal adds, unless the file's name has them."""
    if not text:
        raise UsageError("Name a file after the command.")
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        bare = text[1:-1].replace("'\\''", "'")
    else:
        bare = re.sub(r"\\(.)", r"\1", text)
    if bare.startswith("file://"):
        bare = unquote(urlsplit(bare).path)
    return Path(os.path.expanduser(text if os.path.lexists(text) else bare))


def take_pictures(message: str) -> tuple[str, list[Picture]]:
    """The message without the paths of pictures that exist, and those pictures."""
    pictures, kept, at = [], [], 0
    for found in _PATH.finditer(message):
        start, end = found.span("all")
        if start >= at and os.path.isfile(path := typed_path(found["all"])):
            pictures.append(Picture.open(path))
            kept.append(message[at:start].rstrip(" "))
            at = end
    return ("".join([*kept, message[at:]]).strip() if pictures else message), pictures
