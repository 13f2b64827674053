"""Tools, hooks, MCP and typed answers, as an agent's author uses them."""

import asyncio
import functools
import json
import sqlite3
import threading
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pydantic
import pytest

import mlx_expert_pager as mep
from mlx_expert_pager.api.loop import in_thread
from mlx_expert_pager.chat.request import Request


@pytest.fixture(autouse=True)
def home():
    """The Session is shared, and has a home of its own."""


@pytest.fixture(scope="module")
def shared(stock, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MEP_HOME", str(tmp_path_factory.mktemp("home")))
        with mep.Session(stock, resident=1, context=2048) as session:
            yield session


@pytest.fixture
def talk(shared):
    return shared.conversation()


def call(name, /, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def add(a: int, b: int = 1) -> int:
    """Add two numbers."""
    return a + b


def results(talk):
    return [message["content"] for message in talk.messages if message["role"] == "tool"]


def run(work):
    return asyncio.run(asyncio.wait_for(work, 60))


@pytest.mark.parametrize("streamed", [False, True])
def test_async_tools_run_together_on_the_callers_loop(streamed, talk, script):
    async def main():
        loop, meeting = asyncio.get_running_loop(), asyncio.Barrier(2)

        async def meet(n: int) -> int:
            assert asyncio.get_running_loop() is loop
            await meeting.wait()
            return n

        if streamed:
            return [chunk async for chunk in talk.stream("Go", tools=[meet])][-1].reply
        return await talk.achat("Go", tools=[meet])

    script += [call("meet", n=1) + call("meet", n=2), "Done."]
    assert run(main()).text == "Done." and results(talk) == ["1", "2"]


def test_blocking_calls_run_tools_on_the_callers_thread_even_in_a_notebook(talk, script):
    database = sqlite3.connect(":memory:")

    def query() -> int:
        return database.execute("select 7").fetchone()[0]

    async def later() -> str:
        await asyncio.sleep(0)
        return "soon"

    async def cell():
        return talk.chat("Go", tools=[query, later])

    script += [call("later") + call("query"), "Done."]
    assert run(cell()).text == "Done." and results(talk) == ["soon", "7"]


@pytest.mark.parametrize("way", ["task", "timeout", "session"])
def test_cancelling_reaches_an_async_tool(way, shared, talk, script):
    happened = []

    async def main():
        begun = asyncio.Event()

        async def send() -> None:
            begun.set()
            try:
                await asyncio.sleep(30)
                happened.append("sent")
            finally:
                happened.append("left")

        async def ask():
            async with limit:
                return await talk.achat("Go", tools=[send])

        limit = asyncio.timeout(None)
        task = asyncio.create_task(ask())
        await begun.wait()
        {"task": task.cancel, "timeout": lambda: limit.reschedule(0), "session": shared.cancel}[
            way
        ]()
        await asyncio.wait([task])
        assert happened == ["left"]
        assert way != "session" or task.result().finish_reason == "cancelled"
        return await talk.achat("And now?")

    script += [call("send"), "Fine."]
    assert run(main()).text == "Fine." and "did not finish" in results(talk)[0]


def test_a_stream_shows_each_call_and_its_result_and_leaving_it_runs_nothing(talk, script):
    script += [call("add", a=2), "Three.", call("add", a=5)]
    seen = [
        chunk.call.name if chunk.call else chunk.tool_result.result if chunk.tool_result else "text"
        for chunk in talk.stream("Go", tools=[add])
        if not chunk.reply
    ]
    assert list(dict.fromkeys(seen)) == ["add", "3", "text"]
    for chunk in talk.stream("Again", tools=[add]):
        if chunk.call and chunk.call.last:
            break
    assert "6" not in results(talk)


def test_a_stream_that_nobody_reads_holds_up_no_later_turn(talk, script, monkeypatch):
    monkeypatch.setattr("mlx_expert_pager.api.turn.READER_WAIT_SECONDS", 0.01)
    script += [call("add", a=2), "Three.", "Next."]
    first = talk.stream("Go", tools=[add])
    assert talk.chat("More").text == "Next." and first.result().text == "Three."


@pytest.mark.parametrize("blocking", [True, False])
@pytest.mark.parametrize("async_hook", [True, False])
def test_a_hook_approves_changes_or_refuses(blocking, async_hook, talk, script):
    def decide(call):
        if call.arguments["a"] == 4:
            raise mep.ToolError("not on Sundays")
        return {1: True, 2: False, 3: {"a": 30}}[call.arguments["a"]]

    async def decide_later(call):
        return decide(call)

    script += ["".join(call("add", a=a) for a in (1, 2, 3, 4, "x")), "Done."]
    options = {"tools": [add], "approve": decide_later if async_hook else decide}
    reply = talk.chat("Go", **options) if blocking else run(talk.achat("Go", **options))
    *decided, wrong = results(talk)
    assert decided == ["2", "Error: the user refused this call.", "31", "Error: not on Sundays"]
    assert "a: Input should be a valid integer" in wrong
    assert talk.messages[1]["tool_calls"][2]["function"]["arguments"] == {"a": 30}
    assert reply.tool_calls[2].arguments == {"a": 30}


def test_a_hook_that_says_nothing_approves_nothing(talk, script):
    script.append(call("add", a=1))
    with pytest.raises(mep.PagerError, match="approve returned None"):
        talk.chat("Go", tools=[add], approve=lambda call: None)
    assert "was not run" in results(talk)[0]


class City(pydantic.BaseModel):
    name: Literal["Lyon", "Oslo"]
    warm: bool


@pytest.mark.parametrize("blocking", [True, False])
@pytest.mark.parametrize("bug", [OSError, pydantic.ValidationError, mep.ToolError])
def test_a_bug_reaches_the_program_and_a_tool_error_the_model(bug, blocking, talk, script):
    def look():
        raise City() if bug is pydantic.ValidationError else bug("secret")

    def ask(text):
        return talk.chat(text, tools=[look]) if blocking else run(talk.achat(text, tools=[look]))

    script += [call("look"), "Sorry."]
    if bug is mep.ToolError:
        assert ask("Go").text == "Sorry." and results(talk) == ["Error: secret"]
        return
    with pytest.raises(bug):
        ask("Go")
    assert ask("Well?").text == "Sorry." and results(talk) == ["Error: this call did not finish."]


def test_a_search_that_finds_nothing_is_a_bug_and_no_hang(talk, script):
    def first():
        return next(iter(()))

    script.append(call("first"))
    with pytest.raises(RuntimeError, match="StopIteration"):
        run(talk.achat("Go", tools=[first]))


def test_a_class_as_a_tool_and_an_array_as_a_result(talk, script):
    def count():
        return {"all": np.arange(3)}

    assert Request(tools=[City]).schemas[0]["function"]["description"] == ""
    script += [call("City", name="Oslo", warm=False) + call("count"), "."]
    talk.chat("Go", tools=[City, count])
    assert results(talk) == ['{"name": "Oslo", "warm": false}', '{"all": [0, 1, 2]}']


def test_what_cannot_be_described_is_refused_with_the_cause():
    def vague(thing: "Missing"): ...  # noqa: F821

    async def endless():
        yield

    for options, why in [
        ({"tools": [vague]}, "'Missing' is not defined"),
        ({"tools": [endless]}, "yields its results"),
        ({"schema": list[threading.Thread]}, "schema for <class 'threading.Thread'>"),
    ]:
        with pytest.raises(mep.PagerError, match=why):
            Request.of(**options)


def test_models_partials_and_objects(talk, script):
    def find(user: str, city: "City", *, limit: int = 1) -> list[City]:
        """Find it."""
        return [city] * limit

    class Counter:
        async def __call__(self, by: int):
            """Count."""
            return {"é": {by}}

    tools = [functools.partial(find, "me", limit=2), Counter()]
    found, counter = (schema["function"] for schema in Request(tools=tools).schemas)
    assert (found["name"], found["description"]) == ("find", "Find it.")
    assert (
        list(found["parameters"]["properties"]) == ["city"] and counter["description"] == "Count."
    )
    lyon = {"name": "Lyon", "warm": True}
    script += [
        call("find", city=lyon) + call("find", city=lyon, limit=9) + call("Counter", by=3),
        ".",
    ]
    talk.chat("Go", tools=tools)
    twice, refused, counted = results(talk)
    assert json.loads(twice) == [lyon] * 2 and "limit" in refused and counted == '{"é": [3]}'


def test_a_tools_parameters_are_used_or_refused():
    parameters = {"type": "object", "properties": {"city": {"type": "string"}}}
    for key in ("parameters", "input_schema", "inputSchema"):
        assert Request(tools=[{"name": "f", key: parameters}]).parameters == {"f": parameters}
    for tool in ({"name": "f", "args_schema": parameters}, {"name": "f", **parameters}):
        with pytest.raises(mep.PagerError, match="doesn't know"):
            Request(tools=[tool])
    with pytest.raises(mep.PagerError, match="Two tools"):
        Request(tools=[functools.partial(add, 1), functools.partial(add, 2)])


def test_results_that_the_caller_sends_continue_the_conversation(talk, script):
    script += [call("weather") + call("add", a=1), call("add", a=7), "Sunny."]
    reply = talk.chat("Go", tools=[{"name": "weather"}, add])
    theirs, ours = reply.tool_calls
    assert (reply.finish_reason, theirs.result, ours.result) == ("tool_calls", None, "2")
    with pytest.raises(mep.PagerError, match=theirs.id):
        talk.chat([{"role": "tool", "tool_call_id": "other", "content": "sun"}])
    with pytest.raises(mep.ContextError):
        talk.chat([{"role": "tool", "content": "sun " * 2000}])
    reply = talk.chat([{"role": "tool", "tool_call_id": theirs.id, "content": "sun"}])
    assert (reply.text, results(talk)) == ("Sunny.", ["2", "sun", "8"])
    with pytest.raises(mep.PagerError, match="No call is waiting"):
        talk.chat([{"role": "tool", "content": "rain"}])


def test_a_result_that_is_too_long_leaves_the_conversation_usable(talk, script):
    def read() -> str:
        return "word " * 2000

    script += ["Noted.", call("read") + call("add", a=1), "Fine."]
    talk.chat("My name is Ada.")
    with pytest.raises(mep.ContextError, match="result of read is too long"):
        talk.chat("Go", tools=[read, add])
    reply = talk.chat("Well?")
    assert (reply.text, reply.dropped_messages, len(talk.messages)) == ("Fine.", 0, 8)
    assert "too long" in results(talk)[0] and results(talk)[1] == "2"


def test_the_tools_of_an_mcp_server(talk, script):
    from mcp import Client
    from mcp.server.mcpserver import MCPServer
    from mcp.server.mcpserver.exceptions import ToolError

    server = MCPServer("shop")

    @server.tool()
    def stock(item: str) -> int:
        """How many there are."""
        if item != "pens":
            raise ToolError("no such item")
        return 42

    async def main():
        async with Client(server) as client:
            tools = await mep.mcp_tools(client.session)
            listed = (await client.list_tools()).tools
            for given in (tools, listed):
                assert Request(tools=given).parameters["stock"]["required"] == ["item"]
            await talk.achat("Go", tools=tools)
            with pytest.raises(mep.PagerError, match="achat"):
                talk.chat("Again", tools=tools)

    script += [call("stock", item="pens") + call("stock", item="ink"), ".", call("stock", item="")]
    run(main())
    assert results(talk)[0] == "42" and "no such item" in results(talk)[1]


def test_loading_does_not_block_the_loop(stock, shared, monkeypatch):
    load, free = mep.Session._load, threading.Event()

    def once_the_loop_has_run(session):
        assert free.wait(30)
        return load(session)

    async def main():
        asyncio.get_running_loop().call_soon(free.set)
        async with mep.Session(stock, resident=1) as session:
            assert (await session.achat("Hi", max_tokens=1)).tokens
        assert session.closed
        with pytest.raises(mep.BudgetError):
            await mep.Session(stock, "1MB").achat("Hi")

    monkeypatch.setattr(mep.Session, "_load", once_the_loop_has_run)
    run(main())


@dataclass
class Trip:
    to: City
    days: Literal[1, 2]


def test_an_answer_is_an_instance_of_its_type(talk):
    trip = talk.chat("Plan", schema=Trip, temperature=1, seed=1).parsed
    assert isinstance(trip, Trip) and isinstance(trip.to, City) and trip.days in (1, 2)
    begun = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": '{"name": "Os'}]
    assert talk.chat(begun, schema=City, continue_last=True).parsed.name == "Oslo"


def test_an_answer_that_is_cut_or_broken_is_not_parsed(talk, monkeypatch):
    class Never(City):
        @pydantic.field_validator("warm")
        def refuse(cls, value):
            raise ValueError("never right")

    unique = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2}
    assert talk.chat("Go", schema=unique).parsed == [1, 1]
    for options, why in [
        ({"schema": City, "max_tokens": 3}, "max_tokens"),
        ({"schema": Never}, "warm: .*never right"),
        ({"schema": unique | {"uniqueItems": True}}, "uniqueItems"),
        ({"schema": City, "stop": "warm"}, "JSON"),
        ({"max_tokens": 1}, "No schema"),
    ]:
        reply = talk.chat([{"role": "user", "content": "Go"}], **options)
        with pytest.raises(mep.AnswerError, match=why):
            _ = reply.parsed


def test_a_warning_holds_nothing_of_the_schema(talk, caplog):
    talk.chat("Go", schema={"type": "string", "format": "acme-merger"}, max_tokens=1)
    assert "not enforced: format" in caplog.text and "acme" not in caplog.text


def test_nothing_blocks_the_loop_while_a_prompt_is_built(shared, talk, monkeypatch):
    built_on = []
    for name in ("chat", "completion", "scoring"):
        build = getattr(shared.prompts, name)
        monkeypatch.setattr(
            shared.prompts,
            name,
            lambda *args, build=build: built_on.append(threading.current_thread()) or build(*args),
        )

    async def main():
        await talk.achat("Hi", max_tokens=1)
        await talk.stream("Hi", max_tokens=1).aresult()
        await talk.complete("Hi", max_tokens=1).aresult()
        await shared.ascore("Hi", " there")
        with pytest.raises(mep.ContextError):
            [chunk async for chunk in talk.stream("word " * 2000)]

    run(main())
    assert len(built_on) == 5 and threading.current_thread() not in built_on


def test_a_reset_waits_for_no_tool_and_saving_waits_for_the_turn(shared, script, tmp_path):
    talk = shared.conversation("Be brief.")

    async def start_over() -> str:
        talk.reset()
        return "done"

    script += [call("start_over"), "Gone.", "Kept."]
    assert run(talk.achat("Go", tools=[start_over])).text == "Gone."
    talk.stream("Next")
    talk.save(tmp_path / "talk")
    saved = shared.resume(tmp_path / "talk").messages
    assert [message["content"] for message in saved] == ["Be brief.", "Next", "Kept."]


def test_a_call_that_continues_a_fence_is_text(talk, script):
    script.append(shown := call("add", a=1) + "\n```")
    begun = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Like so:\n```\n"}]
    reply = talk.chat(begun, tools=[add], continue_last=True)
    assert (reply.text, reply.tool_calls) == (shown, [])


def test_results_are_answered_with_the_options_of_their_question(shared, talk, script, monkeypatch):
    @dataclass
    class Sky:
        sunny: bool

    requests, generate = [], shared.generate
    monkeypatch.setattr(shared, "generate", lambda *a: requests.append(a[1]) or generate(*a))
    script += [call("weather"), call("weather"), '{"sunny": true}', "Next."]
    private = {"store": False, "cache_salt": "a", "adapter": "none"}
    talk.chat("Go", tools=[{"name": "weather"}], schema=Sky, temp=0.5, **private)
    talk.chat([{"role": "tool", "content": "sun"}], tool_choice="required", temperature=0)
    assert talk.chat([{"role": "tool", "content": "sun"}]).parsed == Sky(True)
    talk.chat("More")
    assert all(getattr(r, name) == private[name] for r in requests[:3] for name in private)
    assert [r.temperature for r in requests[:3]] == [0.5, 0, 0]
    assert (requests[2].tool_choice, requests[3].store, requests[3].schema) == ("auto", True, None)


def in_a_notebook(cell):
    """Runs it under an event loop, and fails if it hangs."""
    return in_thread(lambda: asyncio.run(cell())).result(20)


@pytest.mark.parametrize("way", ["chat", "for", "save"])
def test_a_blocked_loop_holds_up_no_unread_stream(way, talk, script, monkeypatch, tmp_path):
    async def three() -> int:
        return 3

    async def cell():
        first = talk.stream("Go", tools=[add, three])
        if way == "save":
            talk.save(tmp_path / "talk")
        else:
            talk.chat("More") if way == "chat" else list(talk.stream("More"))
        return first.result().text

    monkeypatch.setattr("mlx_expert_pager.api.turn.READER_WAIT_SECONDS", 0.01)
    script += [call("add", a=1) + call("three"), "Done.", "Next."]
    assert in_a_notebook(cell) == "Done." and results(talk) == ["2", "3"]


def test_blocking_the_loop_that_a_tool_runs_on_is_refused(talk, script, monkeypatch, tmp_path):
    async def cell():
        begun, go_on = asyncio.Event(), asyncio.Event()

        async def slow() -> bool:
            begun.set()
            return await go_on.wait()

        first = talk.stream("Go", tools=[slow])
        await begun.wait()
        for block in (lambda: talk.chat("More"), lambda: talk.save(tmp_path / "talk")):
            with pytest.raises(mep.PagerError, match="achat"):
                block()
        go_on.set()
        return (await first.aresult()).text

    monkeypatch.setattr("mlx_expert_pager.api.turn.READER_WAIT_SECONDS", 0.01)
    script += [call("slow"), "Done."]
    assert in_a_notebook(cell) == "Done." and len(talk.messages) == 4
