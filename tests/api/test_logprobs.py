"""Log probabilities, against those of the whole model's logits in one pass."""

import asyncio

import mlx.core as mx
import pytest
import tiny
from scripted import Script

import mlx_expert_pager as mep
from mlx_expert_pager.engine.sequence import Sequence

QUESTION = [{"role": "user", "content": "Hi"}]


def assert_the_models(entries, tokens, reference, alternatives):
    """`entries` are for the last of `tokens`."""
    logits = reference(mx.array([tokens]))[0, -len(entries) - 1 : -1].astype(mx.float32)
    rows = (logits - mx.logsumexp(logits, -1, keepdims=True)).tolist()
    assert [entry.token for entry in entries] == tokens[-len(entries) :]
    close = {"abs": 1e-4 if tiny.EXACT else 0.5}
    for entry, row in zip(entries, rows, strict=True):
        best = sorted(row, reverse=True)[:alternatives]
        assert entry.logprob == pytest.approx(row[entry.token], **close)
        assert [other.logprob for other in entry.top] == pytest.approx(best, **close)
        assert [row[other.token] for other in entry.top] == pytest.approx(best, **close)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("stock", {"resident": 1, "speculation": "on"}),
        ("stock", {"resident": 0.25, "prefill_chunk": 16}),
        ("hybrid", {"resident": 0.25, "prefill_chunk": 16}),
    ],
)
def test_a_prompt_and_its_reply_have_the_models_own_values(model, options, request):
    folder = request.getfixturevalue(model)
    reference, prompt = tiny.resident(folder), tiny.encode("ab é " * 9)
    sampling = {"temperature": 0.7, "seed": 1, "logit_bias": {5: 3}, "max_tokens": 8}
    with mep.Session(folder, kernels="mlx", **options) as session:
        plain = session.complete(prompt, **sampling).result()
        assert plain.logprobs == plain.prompt_logprobs == []
        for alternatives in (0, 1, 5):  # The prompt is in the cache, and must be read again.
            scores = {"logprobs": alternatives, "prompt_logprobs": True}
            *_, last = chunks = list(session.complete(prompt, **scores, **sampling))
            reply = last.reply
            first, *rest = reply.prompt_logprobs
            assert (first.token, first.logprob, reply.tokens) == (prompt[0], None, plain.tokens)
            assert len(rest + reply.logprobs) == len(prompt + reply.tokens) - 1
            assert_the_models(rest + reply.logprobs, prompt + reply.tokens, reference, alternatives)
            assert b"".join(entry.bytes for entry in reply.prompt_logprobs).decode() == "ab é " * 9
            assert list(chunks[0].prompt_logprobs) == reply.prompt_logprobs
            assert [entry for chunk in chunks for entry in chunk.logprobs] == reply.logprobs
        alone = session.complete([7], prompt_logprobs=True, prefill_only=True).result()
        assert [entry.logprob for entry in alone.prompt_logprobs] == [None]


def test_tokens_come_with_the_text_that_they_make(stock, monkeypatch):
    Script(monkeypatch).replies.append("aéEN")
    with mep.Session(stock, resident=1) as session:
        *chunks, last = session.stream("Hi", logprobs=0, stop="END")
    made = [b"".join(entry.bytes for entry in chunk.logprobs).decode() for chunk in chunks]
    assert made == [chunk.text for chunk in chunks] == ["a", "é", "EN"]
    assert [entry.token for entry in last.logprobs] == last.reply.tokens[-1:]


@pytest.mark.parametrize("model", ["stock", "hybrid"])
def test_a_continuation_is_scored_and_its_context_read_once(model, request, monkeypatch):
    folder = request.getfixturevalue(model)
    reference, context, cached = tiny.resident(folder), "The capital of France " * 3, []
    start = Sequence.start
    monkeypatch.setattr(
        Sequence, "start", lambda s, *more: (start(s, *more), cached.append(s.cached_tokens))
    )
    with mep.Session(folder, resident=0.25, kernels="mlx") as session:
        for text in ("is Paris", "is Berlin", "is Berlin", "!"):
            score = session.score(context, text)
            assert "".join(token.text for token in score.tokens) == text
            assert_the_models(score.tokens, tiny.encode(context + text), reference, 1)
            assert score == sum(token.logprob for token in score.tokens)
        assert cached == [0] + [len(context) - 1] * 3
        assert session.score(context, "") == 0 and not session.score(context, "Paris").is_greedy
        letters = dict.fromkeys(tiny.encode("a"), 100)
        reply = session.chat(QUESTION, logprobs=1, max_tokens=3, logit_bias=letters)
        score = asyncio.run(session.ascore(QUESTION, "aaa"))
        assert score == pytest.approx(sum(token.logprob for token in reply.logprobs), abs=0.01)
        with pytest.raises(mep.PagerError, match="whole token"):
            session.score("", "Paris")
        with pytest.raises(mep.ContextError):
            session.score("x" * session.context, "y")


def test_only_so_many_logits_exist_at_once_as_the_budget_has_room_for(stock, monkeypatch):
    rows, score = [], Sequence.score
    monkeypatch.setattr(
        Sequence, "score", lambda s, at, logits: (rows.append(len(logits)), score(s, at, logits))
    )
    with mep.Session(stock, resident=0.25) as session:
        plan = session.runtime.plan
        each = plan.workspace // (10 * plan.shape.vocabulary)
        monkeypatch.setattr("mlx_expert_pager.engine.prefill.SCORE_BYTES", each)
        assert len(session.score("x" * 200, "y" * 95).tokens) == 95
    assert max(rows) == 10 and sum(rows) == 95
