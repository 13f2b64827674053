"""Log probabilities, biases and several choices."""

import tracemalloc

import mlx.core as mx
import pytest
import tiny
from serving import HI, serving

from mlx_expert_pager.server.apis.completions import Completion
from mlx_expert_pager.server.exchange import json_response

TEXT = "Once upon a time"


@pytest.fixture(scope="module")
def served(precise):
    with serving(precise, {"parallel": 2, "resident": 0.5}) as running:
        yield running


def test_echo_gives_the_models_own_log_probabilities(served, precise):
    ids = tiny.encode(TEXT)
    logits = tiny.resident(precise)(mx.array([ids]))[0]
    table = (logits - mx.logsumexp(logits, -1, keepdims=True)).tolist()
    wanted = [row[token] for row, token in zip(table, ids[1:])]
    body = {"prompt": [ids, ids[:4]], "echo": True, "logprobs": 2, "temperature": 0}
    answer = served.post("completions", **body, max_tokens=1)
    whole, short = (choice["logprobs"] for choice in answer["choices"])
    assert whole["token_logprobs"][0] is whole["top_logprobs"][0] is None
    assert whole["token_logprobs"][1:] == pytest.approx([*wanted, max(table[-1])], abs=1e-3)
    assert short["token_logprobs"][1:4] == pytest.approx(wanted[:3], abs=1e-3)
    assert max(whole["top_logprobs"][1].values()) == pytest.approx(max(table[0]), abs=1e-3)
    assert "".join(whole["tokens"][:-1]) == TEXT and whole["text_offset"][:3] == [0, 1, 2]
    assert answer["choices"][0]["text"].startswith(TEXT)
    assert answer["usage"]["prompt_tokens"] == len(ids) + 4

    (only,) = served.post("completions", **body | {"prompt": TEXT}, max_tokens=0)["choices"]
    assert (only["text"], len(only["logprobs"]["tokens"])) == (TEXT, len(ids))
    events = served.post("completions", **body, max_tokens=1, stream=True)
    first = [choice for event in events for choice in event["choices"] if choice["index"] == 0]
    assert "".join(choice["text"] for choice in first) == answer["choices"][0]["text"]
    assert [t for choice in first for t in choice["logprobs"]["tokens"]] == whole["tokens"]
    for prompt in ([10**9], [[1], "a", 3], [], [[]], ["a"] * 129):
        served.post("completions", 400, prompt=prompt)


def test_each_chat_api_scores_the_tokens_of_its_answer(served):
    bias = {str(tiny.encode("a")[0]): 100}
    body = {
        "messages": HI,
        "max_tokens": 3,
        "logprobs": True,
        "top_logprobs": 2,
        "logit_bias": bias,
    }
    (choice,) = served.post("chat/completions", **body)["choices"]
    scores = choice["logprobs"]["content"]
    assert choice["message"]["content"] == "".join(score["token"] for score in scores) == "aaa"
    assert scores[0]["bytes"] == [97] and len(scores[0]["top_logprobs"]) == 2
    assert scores[0]["logprob"] <= scores[0]["top_logprobs"][0]["logprob"] < 0
    chunks = [event["choices"][0] for event in served.post("chat/completions", **body, stream=True)]
    streamed = [s["logprob"] for c in chunks if c["logprobs"] for s in c["logprobs"]["content"]]
    assert streamed == pytest.approx([score["logprob"] for score in scores], abs=1e-3)
    served.post("chat/completions", 400, messages=HI, top_logprobs=2)

    asked = {"top_logprobs": 2, "temperature": 0}
    (item,) = served.post("responses", input="Hi", max_output_tokens=1, **asked)["output"]
    line = served.post("/api/chat", messages=HI, options={"num_predict": 1}, stream=False, **asked)
    best = pytest.approx(scores[0]["top_logprobs"][0]["logprob"], abs=1e-3)
    assert item["content"][0]["logprobs"][0]["logprob"] == best
    assert line["logprobs"][0]["logprob"] == best


def test_n_choices_differ_and_repeat_with_a_seed(served):
    body = {"messages": HI, "max_tokens": 6, "n": 3, "seed": 5}
    answer = served.post("chat/completions", **body)
    texts = [choice["message"]["content"] for choice in answer["choices"]]
    assert len(set(texts)) == 3 and [choice["index"] for choice in answer["choices"]] == [0, 1, 2]
    alone = served.post("chat/completions", **body | {"n": 1})
    assert answer["usage"]["prompt_tokens"] == alone["usage"]["prompt_tokens"]
    assert answer["usage"]["completion_tokens"] > alone["usage"]["completion_tokens"]
    streamed, endings = ["", "", ""], []
    for event in served.post("chat/completions", **body, stream=True):
        (choice,) = event["choices"]
        streamed[choice["index"]] += choice["delta"].get("content", "")
        endings += [choice["index"]] * bool(choice["finish_reason"])
    assert (streamed, endings) == (texts, [0, 1, 2])
    served.post("chat/completions", 400, **body | {"n": 0})


@pytest.mark.parametrize("name", ["qwen3", "gptoss"])
def test_the_scores_of_a_chat_leave_out_reasoning_and_its_markers(name, server, say):
    say(name, "Let me see.", "Yes, é <b>.")
    (choice,) = server(name).post("chat/completions", messages=HI, logprobs=True)["choices"]
    scored = bytes(byte for score in choice["logprobs"]["content"] for byte in score["bytes"])
    assert scored.decode() == choice["message"]["content"] == "Yes, é <b>."


def test_scores_are_charged_until_they_are_sent(served, monkeypatch):
    held, admit, release = [0], served.session.admit, served.session.release
    monkeypatch.setattr(
        served.session, "admit", lambda n, **k: admit(n, **k) and not held.append(n)
    )
    monkeypatch.setattr(served.session, "release", lambda n: release(n) or held.append(-n))
    respond = Completion.response

    def measured(handler):
        tracemalloc.start()
        json_response(answer := respond(handler))
        seen.append((tracemalloc.get_traced_memory()[1], sum(held)))
        tracemalloc.stop()
        return answer

    seen = []
    monkeypatch.setattr(Completion, "response", measured)
    served.post("completions", prompt=[TEXT * 8] * 4, echo=True, logprobs=20, max_tokens=0)
    ((needed, charged),) = seen
    assert 10**6 < needed < charged and sum(held) == 0
