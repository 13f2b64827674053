"""Telling a call that a reply only shows, as Markdown code, from one that it makes."""

import re

# It may stand in a list or a quotation. A line with more backticks on it is inline code.
_OPENING = re.compile(r"(?:[ \t>]|[-*+] |\d+[.)] )*(`{3,}(?=[^`]*$)|~{3,})")
_CLOSING = re.compile(r"[ \t>]*(`+|~+)\s*")
_SPAN = re.compile(r"(?<!`)(`+)(?!`).*?(?<!`)\1(?!`)")
# A backtick that a space and words follow, as in "the ` key", opens no span.
_OPEN_SPAN = re.compile(r"`(?:[^`\s][^`]*| ?)$")


def ends_in_code(text: str) -> bool:
    """Whether what follows `text` is inside a fence or between backticks."""
    fence = ""
    for line in text.split("\n"):
        if not fence:
            fence = opening[1] if (opening := _OPENING.match(line)) else ""
        elif (closing := _CLOSING.fullmatch(line)) and closing[1].startswith(fence):
            fence = line = ""
    return bool(fence or _OPEN_SPAN.search(_SPAN.sub("", line)))
