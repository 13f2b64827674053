import asyncio
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import mlx.core as mx
import psutil
import pytest
import tiny
from waiting import occupied, wait_until

import mlx_expert_pager as mep
from mlx_expert_pager.chat.request import Request


@pytest.fixture
def session(stock):
    with mep.Session(stock, resident=0.25) as opened:
        yield opened


def user(text):
    return {"role": "user", "content": text}


def add(a: int, b: int = 1) -> int:
    """Add two numbers."""
    return a + b


def call(**arguments):
    return f"<tool_call>{json.dumps({'name': 'add', 'arguments': arguments})}</tool_call>"


@pytest.mark.parametrize("kernels", ["mlx", "fast"])
@pytest.mark.parametrize("resident", [0.25, 1])
def test_a_reply_is_mlx_lms(resident, kernels, stock, reference):
    with mep.Session(stock, resident=resident, kernels=kernels) as session:
        prompt = session.engine.tokenizer.apply_chat_template(
            [user("Hi")], add_generation_prompt=True
        )
        chunks = list(session.stream("Hi", max_tokens=20))
        reply = chunks[-1].reply
        tiny.assert_greedy(reply.tokens, reference, prompt, session.runtime.backend)
        assert len(reply.tokens) == 20
        assert "".join(chunk.text for chunk in chunks) == reply.text
        assert (reply.finish_reason, reply.stats.prompt_tokens) == ("length", len(prompt))
        again = session.chat([user("Hi")], max_tokens=20)
        assert (again.tokens, again.stats.cached_tokens) == (reply.tokens, len(prompt) - 1)


def test_sampling_is_fresh_unless_seeded(session):
    def ask(**options):
        return session.chat(
            [user("Hi")], max_tokens=12, temperature=1.0, top_p=0.95, top_k=99, **options
        ).tokens

    assert ask() != ask()
    assert ask(seed=1) == ask(seed=1) != ask(seed=2)
    assert ask(seed=1) != ask(seed=1, repetition_penalty=5.0, frequency_penalty=2)


def test_stop_strings_are_never_shown_even_in_part(session, script):
    script += ["one EN two END three", "ends in EN"]
    chunks = list(session.stream("Hi", stop="END"))
    assert "".join(chunk.text for chunk in chunks) == "one EN two "
    assert chunks[-1].reply.stop_sequence == "END"
    assert session.chat("Hi", stop=["END"]).text == "ends in EN"


def test_reasoning_is_kept_apart(session, script):
    session.engine.template.think_start, session.engine.template.think_end = "<think>", "</think>"
    script.append("<think>\nhmm, STOP</think>\n\nThe answer <b>é</b>")
    reply = session.chat("Hi", stop="STOP")
    assert (reply.reasoning, reply.text) == ("hmm, STOP", "The answer <b>é</b>")


def test_functions_are_run_and_their_failures_reported_to_the_model(session, script):
    script += [call(a="many"), call(a=2, b=3) + call(a=1), "It is 5."]
    reply = session.chat("Add", tools=[add])
    assert reply.text == "It is 5." and reply.finish_reason == "stop"
    assert [c.result[:5] for c in reply.tool_calls] == ["Error", "5", "2"]
    roles = "user assistant tool assistant tool tool assistant"
    assert [m["role"] for m in session.messages] == roles.split()


def test_the_tool_loop_is_bounded_and_schemas_are_left_to_the_caller(session, script):
    script += [call(a=1)] * 4
    reply = session.chat("Add", tools=[add], max_tool_rounds=2)
    assert [c.result for c in reply.tool_calls] == ["2", "2", None]
    reply = session.chat([user("Add")], tools=[{"name": "add"}])
    assert (reply.finish_reason, reply.tool_calls[0].arguments) == ("tool_calls", {"a": 1})


@pytest.mark.parametrize("text", ["<tool_call>{oops</tool_call>!", "<tool_call>{"])
def test_a_call_that_does_not_parse_is_text(text, session, script):
    script.append(text)
    reply = session.chat("Add", tools=[add])
    assert (reply.text, reply.tool_calls) == (text, [])


@pytest.mark.parametrize("opener", ["<|tool_call|>", "<tool_call>"])
def test_granites_call_format(opener, stock, tmp_path, script):
    folder = shutil.copytree(stock, tmp_path / "model")
    template = "{# <|tool_call|> #}{% for m in messages %}{{m.role}}:{{m.content}};{% endfor %}"
    (folder / "chat_template.jinja").write_text(template)
    text = '<|tool_call|>[{"name": "add", "arguments": {"a": 4}}]'
    script += [text.replace("<|tool_call|>", opener), "Five."]
    with mep.Session(folder, resident=0.25) as session:
        assert session.chat("Add", tools=[add]).tool_calls[0].result == "5"
        assert f"assistant:{text};" in session.engine.template.render(session.messages, Request())


@pytest.mark.parametrize("seed", range(3))
def test_output_follows_a_schema(seed, session):
    colour = {"$ref": "#/$defs/colour"}
    schema = {
        "$defs": {"colour": {"enum": ["red", "green"]}},
        "type": "object",
        "properties": {"colour": colour, "n": {"type": "integer", "minimum": 1, "maximum": 9}},
        "required": ["colour", "n"],
        "additionalProperties": False,
    }
    options = {"temperature": 1.0, "seed": seed}
    free = json.loads(session.chat("Pick", schema=schema, **options).text)
    tools = [{"name": "paint", "parameters": schema}]
    (forced,) = session.chat("Pick", tools=tools, tool_choice="required", **options).tool_calls
    for value in (free, forced.arguments):
        assert value["colour"] in ("red", "green") and 1 <= value["n"] <= 9


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"max_tokens": 0}, "at least 1"),
        ({"temperature": float("nan")}, "from 0 to"),
        ({"colour": 1}, "no option"),
        ({"schema": {"type": "nonsense"}}, "schema"),
        ({"tools": [3]}, "A tool must be"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"task": "../x"}, "can't name a task"),
    ],
)
def test_bad_requests_are_refused_and_forgotten(options, words, session):
    with pytest.raises(mep.PagerError, match=words):
        session.chat("Hi", **options)
    assert session.messages == []


def test_the_oldest_turns_make_way(stock, caplog):
    with mep.Session(stock, resident=0.25, context=256, system="Be brief.") as session:
        replies = [session.chat(f"Turn {n} " + "x" * 40, max_tokens=4) for n in range(8)]
        assert any(reply.dropped_messages for reply in replies) and "oldest" in caplog.text
        assert [m["role"] for m in session.messages[:2]] == ["system", "user"]
        kept = list(session.messages)
        for text in ("x" * 300, "x " * 10**6):
            with pytest.raises(mep.ContextError, match="larger --context"):
                session.chat(text)
        assert session.messages == kept
        reply = session.chat([user("x" * 230)])
        assert reply.stats.prompt_tokens + len(reply.tokens) == 256


def test_conversations_on_many_threads_and_in_asyncio(session, reference):
    """Which prefix a turn reuses depends on the order of the turns, and so does where its prefill
    starts. On a GPU that changes the rounding, and a near tie can then fall either way."""

    def talk(number):
        conversation = session.conversation(f"You are number {number}.")
        return conversation, [conversation.chat(text, max_tokens=5) for text in ("Hi", "More")]

    async def talk_async(number):
        conversation = session.conversation(f"You are number {number}.")
        first = await conversation.achat("Hi", max_tokens=5)
        chunks = [chunk async for chunk in conversation.stream("More", max_tokens=5)]
        return conversation, [first, chunks[-1].reply]

    async def together():
        return await asyncio.gather(*map(talk_async, range(4)))

    with ThreadPoolExecutor(4) as pool:
        talks = [*map(talk, range(4)), *pool.map(talk, range(4)), *asyncio.run(together())]
    for conversation, replies in talks:
        for length, reply in zip((2, 4), replies):
            prompt = session.prompts.chat(conversation.messages[:length], Request(), None).tokens
            tiny.assert_greedy(reply.tokens, reference, prompt, session.runtime.backend)


def test_cancelling_keeps_what_was_said(hybrid):
    with mep.Session(hybrid, resident=0.25) as session:
        wanted = session.chat([user("Hi")], max_tokens=8).tokens
        stream = session.stream("Hi", max_tokens=5000)
        for _ in stream:
            break
        assert stream.result().finish_reason == "cancelled"
        assert session.messages[-1]["content"] == stream.result().text != ""
        assert session.chat([user("Hi")], max_tokens=8).tokens == wanted


def test_closing_frees_memory_threads_and_files(roomy):
    def held():
        ours = [t for t in threading.enumerate() if t.name.startswith("mep")]
        return len(ours), len(psutil.Process().open_files()), mx.get_active_memory()

    threads, files, arrays = held()
    before = threads, files, arrays + 500_000  # The stream is still held, with its reply.
    session = mep.Session(roomy, resident=0.5)
    stream = session.stream("Hi", max_tokens=5000)
    next(stream)
    assert all(now > then for now, then in zip(held(), before))
    session.close()
    session.close()
    assert all(now <= then for now, then in zip(held(), before)), (held(), before)
    assert stream.result().finish_reason == "cancelled"
    with pytest.raises(mep.PagerError, match="closed"):
        session.chat("Hi")


def test_a_tool_may_call_the_session_but_not_its_own_conversation(session, script):
    def add(a: int) -> str:
        return session.chat("Again" if a else [user("Aside")]).text

    script += [call(a=0), "inner", call(a=1)]
    with pytest.raises(mep.PagerError, match="can't use the conversation"):
        session.chat("Go", tools=[add])
    assert session.messages[2]["content"] == "inner"


def test_a_queued_request_is_cancelled_without_waiting_its_turn(session):
    with occupied(session):
        stream = session.stream("Hi")
        stream.close()
    assert stream.result().finish_reason == "cancelled" and session.messages == []


def test_so_is_a_turn_that_waits_for_the_one_before(session):
    with occupied(session):
        first, second, third = (session.stream(text, max_tokens=2) for text in "ABC")
        second.cancel()
        wait_until(lambda: second.reply)
    assert [s.result().finish_reason for s in (first, second)] == ["length", "cancelled"]
    assert third.result() and [m["content"] for m in session.messages[::2]] == ["A", "C"]


@contextmanager
def replies_held(session):
    """No reply gets as far as the engine meanwhile."""
    gate = threading.Event()

    async def hold():
        gate.wait()

    session.start(hold())
    try:
        yield
    finally:
        gate.set()


def test_closing_cancels_the_replies_that_have_not_begun(session):
    with replies_held(session):
        streams = [session.stream(prompt) for prompt in ("A", "B", [user("C")])]
        (closing := threading.Thread(target=session.close)).start()
        wait_until(lambda: session.closed)
    closing.join()
    assert [stream.result().finish_reason for stream in streams] == ["cancelled"] * 3


def test_cancelling_a_task_cancels_its_reply(session):
    async def impatient():
        task = asyncio.create_task(session.achat("Hi", max_tokens=3000))
        await asyncio.sleep(0)
        (stream,) = session._streams
        task.cancel()
        await asyncio.wait([task])
        return [[chunk async for chunk in stream] for _ in range(2)]

    chunks, again = asyncio.run(impatient())
    assert chunks[-1].reply.finish_reason == "cancelled" and again == []


def test_replies_have_no_threads_of_their_own(session):
    session.chat([user("Hi")], max_tokens=1)
    with occupied(session):
        before = threading.active_count()
        streams = [session.stream(prompt, max_tokens=1) for prompt in ["Hi", [user("Hi")]] * 4]
        wait_until(lambda: session._history.waiting == 3)
        assert threading.active_count() <= before
    assert all(stream.result().tokens for stream in streams)


def test_a_prompt_far_too_long_gets_the_context_error_even_without_memory(stock, steady):
    with mep.Session(stock, "1GB", context=256) as session:
        session.set_budget(session.runtime.plan.min_budget)
        enormous = "word " * 10**6
        for ask in (session.chat, session.complete, lambda text: session.chat([user(text)])):
            with pytest.raises(mep.ContextError):
                ask(enormous)
        with pytest.raises(mep.BudgetError):
            session.admit(12 * len(enormous))


def test_a_turn_is_prepared_once_unless_another_came_between(session, monkeypatch):
    lengths, build = [], session.prompts.chat
    monkeypatch.setattr(
        session.prompts, "chat", lambda *args: lengths.append(len(args[0])) or build(*args)
    )
    talk = session.conversation()
    talk.chat("One", max_tokens=2)
    assert lengths == [1]
    with occupied(session):
        streams = [talk.stream(text, max_tokens=2) for text in ("Two", "Three")]
    for stream in streams:
        stream.result()
    assert (lengths, len(talk.messages)) == ([1, 3, 3, 5], 6)


def test_a_continuation_keeps_its_first_space_and_an_answer_drops_it(session, script):
    script.extend([" blue sea"] * 4)
    begun = [user("Hi"), {"role": "assistant", "content": "The"}]
    assert session.chat(begun, continue_last=True).text == " blue sea"
    assert session.complete("The").result().text == " blue sea"
    assert session.chat(begun[:1], continue_last=True).text == "blue sea"
    assert session.chat(begun).text == "blue sea"
