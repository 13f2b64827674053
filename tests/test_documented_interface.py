"""A program that follows the user docs of release d91f6c2 keeps working. Only what those docs show
is held here; every other name may change."""

import inspect
import json

import click
import pytest
import released

import mlx_expert_pager as mep
import shard_tools
from mlx_expert_pager.cli.main import main

FLAGS = json.loads((released.FOLDER / "d91f6c2.json").read_text())["flags"]
CONVERSATION = "chat achat stream reset save messages"
SESSION = f"""{CONVERSATION} complete conversation resume classify set_task prefetch count_tokens
    stats context budget set_budget rest cancel close"""
COUNTERS = """hits misses foreseen prefetched bytes_read bytes_fetched resident_fraction
    peak_memory_bytes"""
REPLY_STATS = f"""{COUNTERS} hit_rate task prefill_tps decode_tps prompt_tokens cached_tokens
    generated_tokens reasoning_tokens accepted_draft_tokens"""
LOAD_OPTIONS = {
    **dict.fromkeys(["bits", "kv_bits", "task", "revision", "disk_budget", "trace", "adapters"]),
    **dict(resident=0.5, context=1024, policy="task", learn=True, on_demand=False, threads=1),
    **dict(trust_remote_code=False, distributed=False, one_graph="auto", kernels="fast", readers=8),
    **dict(bypass_cache=False, lookahead="auto", prefill_chunk=2048, pool_scale=1.0),
    "paged_share": 1.0,
}
SESSION_OPTIONS = {
    **dict(system="Be brief.", draft_model=None, sampling="greedy", parallel=1),
    **dict(prompt_cache="off", speculation="off"),
}
REQUEST_OPTIONS = {
    **dict(max_tokens=2, temperature=0.5, top_p=0.9, top_k=5, min_p=0.1, seed=1, stop=["###"]),
    **dict(repetition_penalty=1.1, presence_penalty=0.1, frequency_penalty=0.1, task="code"),
    **dict(adapter="none", thinking=False, reasoning_effort="none", break_loops=False),
    **dict(reasoning_budget=None, chat_template_kwargs={}, schema=None, strict=False, tools=None),
    **dict(parallel_tool_calls=True, tool_choice="auto", max_tool_rounds=8, continue_last=False),
    "prefill_only": False,
}


def lacking(value, names):
    return [name for name in names.split() if not hasattr(value, name)]


def test_errors():
    for name in ("BudgetError", "ContextError", "Cancelled"):
        assert issubclass(getattr(mep, name), mep.PagerError)
    assert issubclass(shard_tools.ShardError, Exception)


def test_a_session(stock):
    with mep.Session(stock, **LOAD_OPTIONS, **SESSION_OPTIONS) as session:
        assert lacking(session, SESSION) == []
        assert lacking(session.conversation(system=None), CONVERSATION) == []
        reply = session.chat("Hi", **REQUEST_OPTIONS)
        assert lacking(reply, "text reasoning tool_calls tokens finish_reason messages") == []
        assert lacking(reply.stats, REPLY_STATS) == lacking(session.stats(), COUNTERS) == []
        *_, last = stream = session.stream("Hi", max_tokens=2, temp=0)
        assert lacking(last, "text reasoning call") == lacking(stream, "cancel") == []
        assert isinstance(last.reply, mep.Reply)
        assert len(session.complete("Hi", max_tokens=2, temp=0).result().tokens) == 2


def test_load(stock):
    model, tokenizer = mep.load(stock, **LOAD_OPTIONS)
    assert lacking(mep.stats(model), COUNTERS) == lacking(tokenizer, "encode") == []


def test_sharding():
    names = "bits experts_per_shard revision trust_remote_code profile"
    builds = "expert_bits cold_bits cold_share bake keep"
    options = dict.fromkeys(f"{names} {builds}".split())
    inspect.signature(shard_tools.shard).bind("model", "folder", **options)
    inspect.signature(shard_tools.push).bind("folder", "you/name", private=False)


@pytest.mark.parametrize("name", FLAGS)
def test_commands_and_flags(name):
    command, context = main, click.Context(main, **main.context_settings)
    for word in name.split()[1:]:
        command = command.get_command(context, word)
    options = [p for p in command.get_params(context) if isinstance(p, click.Option)]
    now = {flag: not p.is_flag for p in options for flag in (*p.opts, *p.secondary_opts)}
    assert FLAGS[name].items() <= now.items()
