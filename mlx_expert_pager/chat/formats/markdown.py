"""Telling a call that a reply only shows, as Markdown code, from one that it makes."""

import re

# It may stand in a list or a quotation. A line with more backticks on it is inline code.
_OPENING = re.compile(r"(?:[ \t>]|[-*+] |\d+[.)] )*(`{3,}(?=[^`]*$)|~{3,})")
_CLOSING = re.compile(r"[ \t>]*(`+|~+)\s*")
_SPAN = re.compile(r"(?<!`)(`+)(?!`).*?(?<!`)\1(?!`)")
# A backtick that a space and words follow, as in "the ` key", opens no span.
_OPEN_SPAN = re.compile(r"`(?:[^`\s][^`]*| ?)$")
# Nor does a tag that prose follows, as in "a <code> tag", open an element.
_TAG = re.compile(r"(?i)<(pre|code)(?:\s[^<>]*)?>(?!(?:<code>)?(?: +\w|[,.;:)?!/]))|</(pre|code)>")
_QUOTE = re.compile(r"^(?: {0,3}> ?)+")
_ITEM = re.compile(r" *(?:[-*+]|\d+[.)]) {1,4}")
_HEADING = re.compile(r" *#{1,6} ")


def ends_in_code(text: str) -> bool:
    """Whether what follows `text` is in a fence, an indented block, <pre>, <code> or backticks."""
    fence = element = ""
    for line in text.split("\n"):
        if fence:
            if (closing := _CLOSING.fullmatch(line)) and closing[1].startswith(fence):
                fence = line = ""
        elif not element and (opening := _OPENING.match(line)):
            fence = opening[1]
        else:
            for opened, closed in _TAG.findall(_SPAN.sub("", line)):
                element = "" if closed.lower() == element != "" else element or opened.lower()
    return bool(fence or element or _OPEN_SPAN.search(_SPAN.sub("", line))) or _ends_indented(text)


def _ends_indented(text: str) -> bool:
    """As CommonMark has it, except that the start of a reply is never code: models indent real
    calls there."""
    margins, in_code, may_start = [0], False, False  # The margins of the open list items.
    for whole in f"{text}x".lstrip().expandtabs(4).split("\n"):
        if not (line := _QUOTE.sub("", whole)).strip():
            may_start = True
            continue
        indent = len(line) - len(line.lstrip(" "))
        margins = [margin for margin in margins if margin <= indent]
        in_code = may_start and indent >= margins[-1] + 4
        may_start = in_code or bool(_HEADING.match(line))
        if not in_code and (item := _ITEM.match(line)):
            margins.append(item.end())
    return in_code
