"""Prefixes that last: how little a parting prompt loses, and the files that outlive a process."""

import json
import os
import random
import signal
import stat
import subprocess
import sys
import threading
from subprocess import PIPE

import lora
import pytest
import tiny
from waiting import wait_until

import mlx_expert_pager as mep
from mlx_expert_pager.engine.prefixes import cache, disk, kvfile
from mlx_expert_pager.engine.prefixes.cache import PrefixCache
from mlx_expert_pager.engine.prompt_cache import SPACING
from mlx_expert_pager.memory.plan import Plan
from mlx_expert_pager.storage import lru, prompts

KINDS = ["stock", "hybrid", "windowed"]
TEXT = "".join(random.Random(0).choices("abcdefghij ", k=5000))  # A token for each letter.


def session_on(folder, prompt_cache="100MB", **options):
    return mep.Session(folder, resident=0.5, prompt_cache=prompt_cache, learn=False, **options)


def answer(session, text, **options):
    return session.complete(text, **{"max_tokens": 4, **options}).result()


def once(folder, text, *args, **options):
    with session_on(folder, *args, **options) as session:
        return answer(session, text)


def assert_same(reply, wanted):
    assert reply.tokens == wanted.tokens or not tiny.ON_CPU  # A GPU rounds by its chunks.


def files(pattern="*"):
    return sorted(prompts.prompts_home().glob(f"*/{pattern}"))


def size():
    return sum(path.stat().st_size for path in files())


@pytest.fixture
def few_checkpoints(monkeypatch):
    """As with a real model, whose checkpoints are tens of megabytes each."""
    monkeypatch.setattr(cache, "EXTRA_CHECKPOINT_BYTES", 0)


@pytest.mark.parametrize("kind", KINDS)
def test_a_prompt_that_parts_anywhere_loses_little(kind, request, few_checkpoints):
    folder = request.getfixturevalue(kind)
    texts = [TEXT[:3200], TEXT[:1100] + "X", TEXT[:600] + "Y" * 50]
    with session_on(folder) as session:
        replies = [answer(session, text) for text in texts]
    texts += [TEXT[:1600] + "Z", texts[2] + "and on"]
    with session_on(folder) as session:  # After a restart.
        replies += [answer(session, text) for text in texts[3:]]
    for shared, reply in zip((0, 1100, 600, 1600, 650), replies):
        assert 0 <= shared - reply.stats.cached_tokens < (1 if kind == "stock" else SPACING)
    assert replies[4].stats.cached_tokens >= 649
    with session_on(folder, "off") as session:
        for text, reply in reversed(list(zip(texts, replies))[1:]):
            assert_same(reply, answer(session, text))


def test_without_a_disk_checkpoints_are_spread_over_the_prompt(hybrid, few_checkpoints):
    with session_on(hybrid, "off") as session:
        answer(session, TEXT[:4200])
        for shared in (4000, 3000, 2000):
            cached = answer(session, TEXT[:shared] + "X").stats.cached_tokens
            assert 0 <= shared - cached < 4200 / 4 + SPACING
    assert not prompts.prompts_home().exists()


@pytest.mark.parametrize("speculation", ["off", "on"])
def test_a_prompt_may_part_in_the_middle_of_a_reply(speculation, windowed):
    with mep.Session(windowed, resident=1, speculation=speculation) as session:
        schema = {"const": "a" * 40} if speculation == "off" else None
        reply = answer(session, TEXT[:490], max_tokens=40, schema=schema)
        prompt = tiny.encode(TEXT[:490]) + reply.tokens[:30] + [7, 7]
        session.engine.template.encode = lambda *_, **__: prompt
        assert answer(session, "?").stats.cached_tokens == SPACING


def test_a_step_that_is_built_ahead_skips_no_checkpoint(windowed):
    with mep.Session(windowed, resident=1) as session:
        reply = answer(session, TEXT[: SPACING - 1], max_tokens=8)
        prompt = tiny.encode(TEXT[: SPACING - 1]) + reply.tokens[:4] + [7, 7]
        session.engine.template.encode = lambda *_, **__: prompt
        assert answer(session, "?").stats.cached_tokens == SPACING


def test_a_resumed_conversation_keeps_no_other_from_the_disk(stock, tmp_path):
    with session_on(stock, system=TEXT[:100]) as session:
        session.chat("Hi", max_tokens=1)
        session.save(tmp_path / "talk")
        resumed = session.resume(tmp_path / "talk")
        for cached in (False, True):
            session.rest()
            reply = session.conversation(TEXT[200:300]).chat("Hi", max_tokens=1)
            assert (reply.stats.cached_tokens > 100) == cached
            session.rest()
            assert len(session.engine._prefixes._idle) == 1
        assert resumed.chat("More", max_tokens=1).stats.cached_tokens > 100


def test_the_copy_of_an_earlier_prompts_segment_is_charged(stock, monkeypatch):
    """A short request runs while a long one's segments are still being written."""
    wanted, for_writing = [], PrefixCache._for_writing
    monkeypatch.setattr(PrefixCache, "write_behind", lambda self: False)
    with session_on(stock) as session:
        answer(session, TEXT[:600], max_tokens=1)
        monkeypatch.setattr(
            PrefixCache, "_for_writing", lambda *a: wanted.append(a[1]) or for_writing(*a)
        )
        answer(session, "X", max_tokens=1)
    assert min(wanted) >= SPACING


def test_nothing_is_written_twice_or_on_the_engines_thread(hybrid, monkeypatch):
    writes, write = [], kvfile.Writer.write

    def watched(self, file):
        writes.append((self._record["name"], threading.current_thread().name))
        write(self, file)

    def tokens_in(path):
        return len(kvfile.KvFile.open(path, disk.KIND).record["tokens"])

    monkeypatch.setattr(kvfile.Writer, "write", watched)
    with session_on(hybrid) as session:
        for text in (TEXT[:700], TEXT[:900], TEXT[:800] + "X" * 100):
            answer(session, text, max_tokens=1)
        wait_until(lambda: sum(map(tokens_in, files("*.kv"))) == 1000)
        assert {thread for _, thread in writes} == {"mep-prompt-cache"}
    count = len(writes)
    assert count == len(dict(writes)) == len(files())
    with session_on(hybrid) as session:
        assert answer(session, TEXT[:900], max_tokens=1).stats.cached_tokens == 899
    assert len(writes) == count


def test_with_no_memory_to_spare_the_engine_writes_for_itself(stock, steady):
    with pytest.raises(mep.BudgetError) as refusal:
        mep.Session(stock, 1, context=512)
    for cached in (0, 499):
        with mep.Session(
            stock, refusal.value.min_budget_bytes, context=512, prompt_cache="9MB"
        ) as s:
            assert answer(s, TEXT[:500]).stats.cached_tokens == cached
            assert sum(s.runtime.statement().values()) <= s.budget


def test_what_changes_a_cache_is_in_its_key(stock, tmp_path):
    tiny.need_quantized_cache(4)
    text, adapters = TEXT[:100], {"a": lora.make(tmp_path / "a", stock)}
    twin = tiny.make(tmp_path / stock.name, num_experts=16, seed=1)
    loads = [(stock, {}), (twin, {}), (stock, {"kv_bits": 4}), (stock, {"kv_bits": 8})]
    loads += [(stock, {"kernels": "mlx"})] * tiny.ON_CPU
    first = [once(folder, text, **options) for folder, options in loads]
    assert [reply.stats.cached_tokens for reply in first] == [0] * len(loads)
    for (folder, options), wanted in zip(loads, first):
        reply = once(folder, text, **options)
        assert reply.stats.cached_tokens == 99
        assert_same(reply, wanted)
    for cached in (0, 99):
        with session_on(stock, adapters=adapters) as session:
            assert answer(session, text).stats.cached_tokens == 99
            assert answer(session, text, adapter="a").stats.cached_tokens == cached


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("pattern", ["*.kv", "*.state"])
def test_a_damaged_file_is_a_miss_and_is_mended(pattern, hybrid):
    text = TEXT[:200]
    with session_on(hybrid) as session:
        wanted = answer(session, text)
        for damage in (
            lambda path: flip(path, 100),
            lambda path: flip(path, -60),  # In an array.
            lambda path: flip(path, 1),  # In the header's length.
            lambda path: flip(path, path.read_bytes().index(b"tokens") + 1),
            lambda path: path.write_bytes(path.read_bytes()[:-1]),
            lambda path: path.write_bytes(b""),
            lambda path: path.write_bytes(
                next(f for f in files() if f.suffix != path.suffix).read_bytes()
            ),
        ):
            session.rest()  # Only the disk has it now.
            for path in files(pattern):
                damage(path)
            for cached in (0, 199):
                reply = answer(session, text)
                assert reply.stats.cached_tokens == cached
                assert_same(reply, wanted)
                session.rest()


def test_the_least_recently_used_make_way(stock):
    a, b, c = (letter + TEXT[:600] for letter in "ABC")
    once(stock, a)
    limit = int(2.3 * size())
    with session_on(stock, limit) as session:
        for text in (b, a, c):
            answer(session, text)
            session.rest()
            assert size() <= limit
        assert [answer(session, text).stats.cached_tokens for text in (a, c, b)] == [600, 600, 0]
    # Of a prompt that is larger than the whole cache, the start is kept.
    for cached in (0, SPACING):
        assert once(stock, "D" + TEXT[:1100], limit // 2).stats.cached_tokens == cached
        assert 0 < size() <= limit // 2


KILLED_WHILE_WRITING = """
import os, sys, mlx_expert_pager as mep
from mlx_expert_pager.engine.prefixes.kvfile import Writer
write, written = Writer.write, []
def dying(self, file):
    if written:
        file.write(b"half")
        file.flush()
        os.kill(os.getpid(), 9)
    written.append(write(self, file))
Writer.write = dying
with mep.Session(sys.argv[1], resident=0.5, prompt_cache="100MB") as session:
    session.complete(sys.argv[2], max_tokens=4).result()
"""


def test_a_kill_loses_only_the_file_being_written(stock):
    killed = subprocess.run([sys.executable, "-c", KILLED_WHILE_WRITING, stock, TEXT[:800]])
    leftover = prompts.prompts_home() / ".partial"
    assert killed.returncode == -signal.SIGKILL and leftover.exists()
    reply = once(stock, TEXT[:800])
    assert reply.stats.cached_tokens == SPACING and not leftover.exists()
    assert_same(reply, once(stock, TEXT[:800], "off"))


SHARING = """
import json, random, sys, mlx_expert_pager as mep
from mlx_expert_pager.storage import prompts
prompts.LOCK_SECONDS = 120  # A busy machine may stop the one that holds it for long.
folder, limit, texts = sys.argv[1], int(sys.argv[2]), sys.argv[3:]
with mep.Session(folder, resident=0.5, prompt_cache=limit, learn=False) as session:
    print(flush=True)
    for index in random.Random(input()).choices(range(len(texts)), k=10):
        reply = session.complete(texts[index], max_tokens=4).result()
        session.rest()
        with (store := prompts.PromptStore(None)).index():
            used = sum(path.stat().st_size for path in store.files())
        print(json.dumps([index, reply.tokens, reply.stats.cached_tokens, used]))
"""


def test_two_processes_share_a_cache_that_is_too_small_for_them(hybrid):
    texts = [letter + TEXT[:length] for letter in "AB" for length in (60, 120, 180)]
    limit, pipes = 400_000, {"stdin": PIPE, "stdout": PIPE, "stderr": PIPE}
    command = [sys.executable, "-c", SHARING, hybrid, str(limit), *texts]
    with subprocess.Popen(command, **pipes) as one, subprocess.Popen(command, **pipes) as two:
        with session_on(hybrid, "off") as session:
            wanted = [answer(session, text).tokens for text in texts]
        assert one.stdout.readline() and two.stdout.readline()  # Both are loaded.
        for seed, process in enumerate((one, two)):
            os.write(process.stdin.fileno(), b"%d\n" % seed)
        outputs, errors = zip(one.communicate(), two.communicate())
    indexes, tokens, cached, sizes = zip(*map(json.loads, b"".join(outputs).splitlines()))
    assert len(indexes) == 20 and b"prompt cache" not in b"".join(errors)
    assert limit / 2 < max(sizes) <= limit and any(cached)
    assert list(tokens) == [wanted[index] for index in indexes] or not tiny.ON_CPU


@pytest.mark.parametrize(("family", "kv_bits"), [("qwen3_5_moe", 4), ("afmoe", 3)])
def test_a_quantised_cache_is_pieced_together_from_several_files(family, kv_bits, tmp_path):
    tiny.need_quantized_cache(kv_bits)
    folder, text = tiny.make(tmp_path / family, family), TEXT[:540] + "X" * 40
    with session_on(folder, kv_bits=kv_bits) as session:
        answer(session, TEXT[:600])
        session.rest()
        parted = answer(session, text, max_tokens=1)
    reply = once(folder, text, kv_bits=kv_bits)
    assert parted.stats.cached_tokens >= SPACING and reply.stats.cached_tokens == len(text) - 1
    assert_same(reply, once(folder, text, "off", kv_bits=kv_bits))


def test_they_are_private_and_can_be_listed_and_removed(stock, hybrid, cli):
    before = os.umask(0)
    try:
        for folder in (stock, hybrid):
            args = ("--prompt-cache", "1GB", "--resident", 0.5, "--max-tokens", 2)
            said = cli("run", folder, TEXT[:100], *args).stderr
            assert said.count(str(prompts.prompts_home())) == 1
    finally:
        os.umask(before)
    for path in (prompts.prompts_home(), *prompts.prompts_home().rglob("*")):
        assert not stat.S_IMODE(path.stat().st_mode) & 0o077, path

    def listed(kind):
        return [item for item in json.loads(cli("cache", "--json").stdout) if item["kind"] == kind]

    assert sum(item["bytes"] for item in listed("prompts")) == size() > 0
    cli("cache", "remove", "--prompts", hybrid)
    assert [item["name"].split("@")[0] for item in listed("prompts")] == [stock.name]
    cli("cache", "remove", "--prompts", hybrid, fails="No prompts are stored")
    with session_on(stock) as session:  # A server that is running carries on.
        cli("cache", "remove", "--prompts")
        assert not files() and listed("profile")
        answer(session, TEXT[:100])
    assert files()


@pytest.mark.parametrize("trouble", ["no folder", "full disk", "locked"])
def test_a_cache_that_cannot_be_written_is_said_once(trouble, stock, home, monkeypatch, caplog):
    held = prompts.PromptStore(None).index()
    if trouble == "no folder":
        home.touch()
    elif trouble == "full disk":
        monkeypatch.setattr(disk, "SPARE_DISK", 10**18)
    else:
        monkeypatch.setattr(prompts, "LOCK_SECONDS", 0.01)
        held.__enter__()
    with session_on(stock) as session:
        assert [len(answer(session, letter + TEXT[:100]).tokens) for letter in "AB"] == [4, 4]
    assert caplog.text.count("The prompt cache can't be saved") == 1 and not files()
    assert ("Make room" in caplog.text) != ("stop that process" in caplog.text)
    assert ("stop that process" in caplog.text) == (trouble == "locked")


def test_removing_prompts_that_are_locked_names_the_way_out(cli, monkeypatch):
    monkeypatch.setattr(prompts, "LOCK_SECONDS", 0.01)
    with prompts.PromptStore(1000).adding("model@0/file", 1, "model") as file:
        file.write(b"x")
    with prompts.PromptStore(None).index():
        cli("cache", "remove", "--prompts", fails="stop that process")


def test_a_lock_that_is_kept_is_waited_for_once(monkeypatch):
    waits, acquire = [], lru.FileLock.acquire
    folder = prompts.PromptStore(1000)
    monkeypatch.setattr(
        lru.FileLock, "acquire", lambda lock, wait: waits.append(wait) or acquire(lock, 0)
    )
    for _ in range(2):
        with prompts.PromptStore(None).index():
            waits.clear()
            for _ in range(3):
                with pytest.raises(OSError, match="locked"), folder.adding("m/file", 1, "m"):
                    pass
        assert waits == [prompts.LOCK_SECONDS, 0, 0]
        folder.tidy()


def test_a_size_that_can_hold_nothing_is_said_once(stock, caplog):
    with session_on(stock, "10kB") as session:
        assert [len(answer(session, letter + TEXT[:100]).tokens) for letter in "AB"] == [4, 4]
    assert caplog.text.count("Make it larger") == 1 and not files()


def test_a_chat_that_pages_holds_one_cache_and_the_checkpoint_that_it_needs(
    hybrid, few_checkpoints, monkeypatch
):
    """As with a template that drops the reasoning from a reply once a question follows it."""
    monkeypatch.setattr(Plan, "pages", True)
    with session_on(hybrid, "off") as session:
        messages, before = [{"role": "system", "content": TEXT[:100]}], 0
        for turn in range(3):
            messages.append({"role": "user", "content": TEXT[turn : turn + 50]})
            stats = session.chat(messages, max_tokens=70).stats
            assert stats.cached_tokens >= before - 1
            messages.append({"role": "assistant", "content": "Rewritten"})
            before = stats.prompt_tokens
        (idle,) = session.engine._prefixes._idle
        assert len(idle._checkpoints.keys() - {0}) == 1
