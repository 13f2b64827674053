"""`mep`, with a model that reads a file through the agent's own tool and then says what it held.

usage: scripted_mep.py TEMPLATE TOOL ARGUMENTS_AS_JSON ...mep's own arguments
"""

import json
import re
import sys

import pytest
from dialects import DIALECTS
from scripted import Script

from mlx_expert_pager.cli.main import main

SECRET = re.compile(r"The password is (\w+-\d+)")


class Reader(Script):
    def next_reply(self, prompt):
        write, request = DIALECTS[name].write, self.turns[-1].sequence.request
        if tool not in request.names:  # A title for the conversation, or the like.
            return None if request.structured else write(prompt, "", "Reading a file")
        if found := SECRET.search(prompt):
            return write(prompt, "I have it.", f"It says {found[1]}.")
        if pictures := self.turns[-1].sequence.prompt.pictures:
            return write(prompt, "I see it.", f"It is {pictures[0].picture.width} wide.")
        assert len(self.turns) < 8, "the tool gave no result"
        return write(
            prompt, "I should read it.", "Reading it now.", [(tool, json.loads(arguments))]
        )


if __name__ == "__main__":
    name, tool, arguments, *own = sys.argv[1:]
    Reader(pytest.MonkeyPatch())
    main(own, "mep")
