from itertools import product

import pytest
from dialects import DIALECTS
from talks import APIS, shape

from mlx_expert_pager.chat.prompt import shared_length

TOOLS = {"read": shape(lines="integer", path="string"), "write": shape(force="boolean")}
ROUNDS = [
    ("Alpha", "", [("read", {"lines": 2, "path": "7"})]),
    ("Beta", "Found", [("write", {"force": True})]),
    ("Gamma", "", [("read", {"path": "é"}), ("write", {})]),
    ("Delta", "Done", []),
]
ENDINGS = {"Chat": ("tool_calls", "stop"), "Responses": ("completed",) * 2}


REVISIONS = ["gemma4_v10", "laguna_v3"]  # One way each is enough for a second template of a format.
WAYS = [
    *product((name for name in DIALECTS if name not in REVISIONS), APIS, (False, True)),
    *product(REVISIONS, APIS[:1], [True]),
]


@pytest.mark.parametrize(("name", "api", "streamed"), WAYS)
def test_three_rounds_of_tools_and_an_answer(name, api, streamed, server, script, say):
    talk = api(server(name).url, streamed, TOOLS, "Be brief.")
    endings, results = ENDINGS.get(api.__name__, ("tool_use", "end_turn")), []
    for reasoning, text, calls in ROUNDS:
        reasoning = reasoning if DIALECTS[name].thought else ""
        calls = calls[:1] if name == "gptoss" else calls  # Its call ends its reply.
        say(name, reasoning, text, calls)
        new = [f"result-{len(results) + n}" for n in range(len(talk.open_calls))]
        said = talk.give(*new) if new else talk.ask(f"{api.__name__} {streamed}: edit the file.")
        assert said.parts() == (reasoning, text, calls)
        assert talk.ending == endings[not calls]
        results += new
        assert [script.prompt.count(result) for result in results] == [1] * len(results)
        if not new:
            continue
        before, now = (turn.sequence for turn in script.turns[-2:])
        computed = before.history[:-1]  # The end token is never fed to the model.
        shared = shared_length(computed, now.prompt.tokens)
        assert said.cached >= shared
        if name == "gptoss":  # Its template writes a call's header in another order.
            call = server(name).session.engine.tokenizer.decode(computed[shared:])
            assert call.startswith("<|channel|>commentary to=")
        else:
            assert shared == len(computed)
    for reasoning, text, _ in ROUNDS[:-1]:
        assert text in script.prompt and (reasoning in script.prompt) == bool(
            DIALECTS[name].thought
        )
