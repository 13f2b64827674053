"""What the prefix cache keeps to itself: from the disk, and from other callers."""

import os
import stat

import pytest
from test_prompt_cache import TEXT, answer, files, session_on

import mlx_expert_pager as mep
from mlx_expert_pager.engine.prefixes.cache import BLOCK
from mlx_expert_pager.engine.prefixes.saved import Saved


def on_disk():
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in files()}


@pytest.mark.parametrize("kind", ["stock", "hybrid"])
def test_a_request_that_is_not_to_be_stored_changes_nothing_on_disk(kind, request):
    folder, secret = request.getfixturevalue(kind), TEXT[:100] + "SECRET" * 10
    with session_on(folder) as session:
        answer(session, TEXT[:100], max_tokens=1)
    before = on_disk()
    with session_on(folder) as session:
        assert answer(session, secret, store=False).stats.cached_tokens >= 99
        session.rest()
        assert answer(session, secret, store=False).stats.cached_tokens == len(secret) - 1
    assert on_disk() == before != {}
    with session_on(folder) as session:
        answer(session, secret, store=False)
        answer(session, TEXT[:100] + "other")  # It takes over that cache, and is stored.
    with session_on(folder) as session:
        assert answer(session, secret).stats.cached_tokens <= 100


def test_salts_share_nothing_in_memory_or_on_disk(stock):
    salts = [None, "", "alice's key", "bob's key"]
    with session_on(stock) as session:
        for cached in (0, 59):
            replies = [answer(session, TEXT[:60], cache_salt=salt) for salt in salts]
            assert [reply.stats.cached_tokens for reply in replies] == [cached] * 4
    with session_on(stock) as session:
        replies = [answer(session, TEXT[:60], cache_salt=salt) for salt in ("eve", *salts)]
    assert [reply.stats.cached_tokens for reply in replies] == [0, 59, 59, 59, 59]
    assert not any(b"alice" in data for _, data in on_disk().values())


@pytest.mark.parametrize("from_disk", [False, True])
def test_coarse_reuse_tells_a_right_guess_from_a_wrong_one_by_nothing(from_disk, stock):
    start, seen = TEXT[:100] + " PIN ", []
    with session_on(stock) as session:
        for guess in ("3x", "4x", "48x", "4821"):
            options = {"coarse_reuse": True, "cache_salt": guess, "max_tokens": 1}
            answer(session, start + "4821, and keep it safe", **options)
            if from_disk:
                session.rest()
            seen.append(answer(session, start + guess, **options).stats.cached_tokens)
    assert seen == [BLOCK] * 4


def test_a_guess_that_is_sent_again_from_the_disk_tells_nothing(stock):
    """A wrong guess gets a file of its own, and a right one needs none."""
    start, seen, options = TEXT[:100] + " PIN ", [], {"coarse_reuse": True, "max_tokens": 1}
    with session_on(stock) as session:
        for text in ("4821, and keep it safe", "39", "48", "39..", "48.."):
            seen.append(answer(session, start + text, **options).stats.cached_tokens)
            session.rest()
    assert seen[1:] == [BLOCK] * 4


def test_coarse_reuse_keeps_whole_messages_and_a_conversations_own_tokens(stock):
    system, options = TEXT[:100], {"coarse_reuse": True, "max_tokens": 3}
    with session_on(stock, "off") as session:
        session.conversation(system).chat("My PIN is 4821", **options)
        reply = session.conversation(system).chat("My PIN is 4000", **options)
        assert reply.stats.cached_tokens == len(f"system\n{system}") + 2  # And its two markers.
        answer(session, "X" * 90, **options)
        assert answer(session, "X" * 90, **options).stats.cached_tokens == 89


@pytest.mark.parametrize("prompt_cache", ["100MB", "off"])
def test_a_prompt_expires_after_a_week_without_use(prompt_cache, stock):
    def age(days):
        for path in files():
            os.utime(path, (path.stat().st_mtime - days * 86400,) * 2)

    with session_on(stock) as session:
        for text in ("A" * 60, "B" * 60):
            answer(session, text, max_tokens=1)
        session.rest()
        age(6)
        assert answer(session, "A" * 60, max_tokens=1).stats.cached_tokens == 59
    before = files()
    age(2)
    with session_on(stock, prompt_cache) as session:
        assert 0 < len(files()) < len(before)
        cached = answer(session, "A" * 60, max_tokens=1).stats.cached_tokens
        assert cached == (0 if prompt_cache == "off" else 59)
        assert answer(session, "B" * 60, max_tokens=1).stats.cached_tokens == 0


@pytest.mark.parametrize("kind", ["stock", "hybrid"])
def test_a_conversation_is_saved_with_its_cache_but_not_what_was_typed(kind, request, tmp_path):
    with session_on(request.getfixturevalue(kind), "off") as session:
        length = session.chat(TEXT[:60], max_tokens=2).stats.prompt_tokens
        typed = [*session.messages, {"role": "user", "content": "Unsent"}]
        session.chat(typed, prefill_only=True, store=False)
        session.save(tmp_path / "talk")
    assert length - 1 <= Saved.open(tmp_path / "talk").length <= length + 2


def test_a_saved_conversation_is_private_and_replaces_only_its_own_kind(stock, tmp_path):
    (notes := tmp_path / "keep.md").write_text("My notes")
    (tmp_path / "to-notes").symlink_to(notes)
    (tmp_path / "to-talk").symlink_to(talk := tmp_path / "talk")
    os.mkfifo(tmp_path / "pipe")
    weights = next(stock.glob("*.safetensors"))
    with session_on(stock, "off") as session:
        session.chat("Hi", max_tokens=1)
        for other in (notes, tmp_path / "to-notes", tmp_path / "pipe", tmp_path, weights):
            with pytest.raises(mep.PagerError, match="not a saved conversation"):
                session.save(other)
        talk.touch(0o644)
        for name in ("talk", "talk", "to-talk"):
            session.save(tmp_path / name)
            assert stat.S_IMODE(talk.stat().st_mode) == 0o600
        assert session.resume(talk).messages == session.messages
    assert notes.read_text() == "My notes" and (tmp_path / "to-talk").is_symlink()
