"""Only new tokens are prefilled, and drafts change nothing."""

import json
import subprocess
import sys

import pytest
import tiny

import mlx_expert_pager as mep
from mlx_expert_pager.chat.prompt import shared_length
from mlx_expert_pager.engine import drafts, speculation
from mlx_expert_pager.paging.trial import Trials

exact = pytest.mark.skipif(not tiny.ON_CPU, reason="a GPU's batches round differently")
KINDS = ["stock", "hybrid", "windowed"]


def message(role, content):
    return {"role": role, "content": content}


def tokens_of(session, messages):
    return session.engine.tokenizer.apply_chat_template(messages, add_generation_prompt=True)


@pytest.mark.parametrize("kind", ["stock", "hybrid"])
def test_a_ten_turn_tool_loop(kind, request):
    folder = request.getfixturevalue(kind)
    messages = [message("system", "Use the tools well. " * 100), message("user", "Begin.")]
    with mep.Session(folder, resident=0.25) as session:
        before = []
        for turn in range(10):
            prompt, reply = tokens_of(session, messages), session.chat(messages, max_tokens=6)
            assert reply.stats.cached_tokens >= 0.95 * shared_length(before, prompt)
            before = prompt + reply.tokens
            function = {"name": "look", "arguments": json.dumps({"turn": turn})}
            call = {
                "id": "c",
                "type": "function",
                "function": {**function, "arguments": {"turn": turn}},
            }
            messages += [
                {**message("assistant", reply.text), "tool_calls": [call]},
                message("tool", "ok"),
            ]
        tiny.assert_greedy(reply.tokens, tiny.resident(folder), prompt, session.runtime.backend)
    assert len(prompt) > 2000


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("kernels", ["mlx", "fast"])
def test_edits_and_other_conversations(kind, kernels, request):
    folder = request.getfixturevalue(kind)
    reference, system = tiny.resident(folder), message("system", "Rules. " * 60)
    first = [system, message("user", "A question. " * 8), message("assistant", "An answer.")]
    turns = [
        ([*first, message("user", "What now? " * 8)], 0),
        ([*first, message("user", "Edited.")], 530),
        ([system, message("user", "Another conversation. " * 4)], 420),
        ([message("user", "Unrelated.")], 0),
        (
            [
                *first,
                message("user", "Edited."),
                message("assistant", "Rewritten"),
                message("user", "?"),
            ],
            550,
        ),
    ]
    with mep.Session(folder, resident=0.25, kernels=kernels) as session:
        for messages, least in turns:
            reply = session.chat(messages, max_tokens=5)
            assert reply.stats.cached_tokens >= least
            prompt, backend = tokens_of(session, messages), session.runtime.backend
            tiny.assert_greedy(reply.tokens, reference, prompt, backend)


RESUME = """
import sys, mlx_expert_pager as mep
for folder, file in zip(sys.argv[1::2], sys.argv[2::2]):
    with mep.Session(folder, resident=0.5) as session:
        reply = session.resume(file).chat("More", max_tokens=6)
        print([reply.tokens, reply.stats.cached_tokens])
"""


def test_saved_and_resumed_in_another_process(request, tmp_path):
    paths, replies = [], []
    for kind in KINDS:
        folder, file = request.getfixturevalue(kind), tmp_path / f"{kind}.safetensors"
        with mep.Session(folder, resident=0.25, system="Rules. " * 20) as session:
            session.chat("Hi", max_tokens=6)
            session.save(file)
            replies.append(session.chat("More", max_tokens=6))
        paths += [folder, file]
    output = subprocess.check_output([sys.executable, "-c", RESUME, *paths])
    for kind, reply, line in zip(KINDS, replies, output.splitlines(), strict=True):
        tokens, cached = json.loads(line)
        assert cached == reply.stats.cached_tokens > 140, kind
        assert tokens == reply.tokens or not tiny.ON_CPU, kind  # A GPU rounds by its slots.


def test_a_foreign_or_damaged_cache_costs_only_a_prefill(stock, hybrid, tmp_path, caplog):
    file = tmp_path / "talk.safetensors"
    with mep.Session(stock, resident=0.25) as session:
        session.chat("Hi", max_tokens=4)
        session.save(file)
        messages, wanted = session.messages, session.chat("More", max_tokens=4).tokens
    with mep.Session(hybrid, resident=0.25) as session:
        assert session.resume(file).messages == messages and "doesn't fit" in caplog.text
    data = file.read_bytes()
    file.write_bytes(data[:-64] + bytes(64))
    with mep.Session(stock, resident=0.25) as session:
        reply = session.resume(file).chat("More", max_tokens=4)
        assert reply.stats.cached_tokens == 0 and "damaged" in caplog.text
        assert reply.tokens == wanted or not tiny.ON_CPU  # A GPU rounds the longer prefill anew.
        for content, words in (
            (b"junk", "not a saved"),
            (data.replace(b'version\\": 2', b'version\\": 3'), "newer"),
        ):
            file.write_bytes(content)
            with pytest.raises(mep.PagerError, match=words):
                session.resume(file)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.2, "seed": 3}])
@exact
def test_drafts_change_nothing(kind, sampling, request, monkeypatch):
    folder = request.getfixturevalue(kind)
    with mep.Session(folder, resident=0.25, speculation="off") as plain:
        prompt = tokens_of(plain, [message("user", "Hi")])
        wanted = [plain.chat(text, max_tokens=40, **sampling).tokens for text in ("Hi", "More")]

    def mostly_right(self, history, count):
        coming = list(enumerate(wanted[0]))[len(history) - len(prompt) :][:count]
        return [token + (index % 7 == 6) for index, token in coming]

    monkeypatch.setattr(drafts.Ngrams, "propose", mostly_right)
    with mep.Session(folder, resident=0.25, speculation="on") as session:
        replies = [session.chat(text, max_tokens=40, **sampling) for text in ("Hi", "More")]
    assert [reply.tokens for reply in replies] == wanted
    assert replies[0].stats.accepted_draft_tokens >= 20


@exact
def test_a_draft_model_is_used_and_charged(hybrid):
    with mep.Session(hybrid, resident=0.25, speculation="off") as plain:
        wanted, trunk = plain.chat("Hi", max_tokens=24).tokens, plain.runtime.statement()["trunk"]
    with mep.Session(hybrid, resident=0.25, speculation="on", draft_model=hybrid) as session:
        reply = session.chat("Hi", max_tokens=24)
        assert session.runtime.statement()["trunk"] > 2 * trunk
    assert reply.tokens == wanted and reply.stats.accepted_draft_tokens >= 18


def test_a_draft_model_keeps_no_more_than_the_reply_that_is_charged(stock):
    with mep.Session(stock, resident=0.25, speculation="on", draft_model=stock) as session:
        session.complete("a" * 700, max_tokens=8).result()
        held = (cache := session.engine._draft._cache).nbytes
        session.complete("b", max_tokens=1).result()
        assert cache.nbytes < held / 10


@exact
def test_a_draft_model_with_scaled_rope(stock, windowed):
    with mep.Session(stock, resident=0.25, speculation="off") as plain:
        wanted = plain.chat("Hi", max_tokens=6).tokens
    with mep.Session(stock, resident=0.25, speculation="on", draft_model=windowed) as session:
        assert session.chat("Hi", max_tokens=6).tokens == wanted


@exact
@pytest.mark.parametrize("family", ["deepseek_v3", "gpt_oss"])
def test_no_drafts_where_a_batch_would_round_differently(family, tmp_path):
    folder = tiny.make(tmp_path / "stock", family)
    with mep.Session(
        folder, resident=0.25, speculation="on", draft_model=folder, kernels="mlx"
    ) as session:
        assert session.chat("Hi", max_tokens=12).stats.accepted_draft_tokens == 0


def test_ngrams_propose_what_followed_before():
    assert drafts.Ngrams().propose([1, 2, 3, 4, 5, 9, 1, 2, 3], 2) == [4, 5]
    assert drafts.Ngrams().propose([1, 2, 3, 4], 2) == []


@pytest.mark.parametrize(("accepts", "bound"), [(False, 1.02), (True, 0.4)])
def test_the_pacer_backs_off_where_it_loses(accepts, bound):
    length, spent, tokens = speculation.DraftLength(Trials(), "auto"), 0.0, 0
    while tokens < 2000:
        count = length()
        cost, accepted = 1 + 0.25 * count, count * accepts
        length.record(cost, count, accepted)
        spent, tokens = spent + cost, tokens + 1 + accepted
    assert spent / tokens < bound
