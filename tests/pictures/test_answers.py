"""With pictures, the logits are transformers' own, however the prompt is read."""

import judge
import numpy as np
import pytest
from seeing import FAMILIES, picture

import mlx_expert_pager as mep
from mlx_expert_pager.engine.sampler import Sampler
from mlx_expert_pager.engine.sequence import Sequence
from mlx_expert_pager.model.layerwise import LayerwisePrefill
from mlx_expert_pager.model.runner import Runner

# The judge takes the id of a picture's token for a picture, wherever it stands.
GREEDY = {"temperature": 0, "max_tokens": 6, "logit_bias": dict.fromkeys(range(256, 320), -100)}
pytestmark = pytest.mark.parametrize("family", FAMILIES)


@pytest.fixture
def judged(monkeypatch, sighted, family, tmp_path):
    """Holds every reply since the last call to transformers, and returns how many there were."""
    sequences, start, choose = [], Sequence.start, Sampler._choose

    def starting(sequence, cache, sampler, *more):
        sequences.append(sequence)
        sequence.logits = sampler.logits = []
        start(sequence, cache, sampler, *more)

    def choosing(sampler, logits, history):
        sampler.logits.append(logits)
        return choose(sampler, logits, history)

    def check():
        for sequence in sequences:
            parts, at, history = [], 0, sequence.history
            for placed in sequence.prompt.pictures:
                parts += [history[at : placed.start - 1], str(tmp_path / placed.picture.name)]
                at = placed.end + 1
            out = tmp_path / "logits.npy"
            judge.ask("see", folder=sighted(family), parts=[*parts, history[at:]], out=out)
            wanted, length = np.load(out), len(sequence.prompt.tokens)
            assert len(wanted) == len(history) > length
            wanted = wanted[length - 1 : -1]
            assert history[length:] == wanted[:, :256].argmax(-1).tolist()
            got = np.concatenate(sequence.logits)
            assert judge.distance(got[: len(wanted)], wanted) < judge.TOLERANCE
        count, sequences[:] = len(sequences), []
        return count

    monkeypatch.setattr(Sequence, "start", starting)
    monkeypatch.setattr(Sampler, "_choose", choosing)
    return check


@pytest.mark.parametrize(
    "options",
    [
        {"resident": 1.0},
        {"resident": 0.5, "one_graph": "on"},
        {"resident": 0.25, "kernels": "mlx", "prefill_chunk": 16},
    ],
    ids=str,
)
def test_one_picture_two_more_and_text_after_them(options, family, sighted, judged, tmp_path):
    wide, tall = picture(tmp_path, 2, (500, 130)), picture(tmp_path, 3, (90, 410))
    with mep.Session(sighted(family), speculation="off", **options) as session:
        session.chat("What is this?", images=[picture(tmp_path, 1)], **GREEDY)
        session.chat("And these?", images=[wide, tall], **GREEDY)
        assert session.chat("Which is best?", **GREEDY).stats.cached_tokens > 150
    assert judged() == 3


def test_layer_by_layer_with_a_picture_over_a_checkpoint(
    family, sighted, judged, tmp_path, monkeypatch
):
    read, commit = [], LayerwisePrefill.commit
    monkeypatch.setattr(LayerwisePrefill, "commit", lambda p: read.append(p.loan) or commit(p))
    parts = [
        {"text": "word " * 94},
        {"type": "image", "image": picture(tmp_path, 1)},
        {"text": "?"},
    ]
    with mep.Session(sighted(family), resident=0.25, prefill_chunk=48) as session:
        session.chat([{"role": "user", "content": parts}], **GREEDY)
    assert judged() == 1 and read[0].tokens > 540


def test_a_batch_of_replies_with_different_pictures(family, sighted, judged, tmp_path, monkeypatch):
    widths, run = set(), Runner.run
    monkeypatch.setattr(
        Runner, "run", lambda r, s: widths.add(s.pictures and s.shape[0]) or run(r, s)
    )
    monkeypatch.setattr("mlx_expert_pager.engine.rounding.Rounding.may_batch", lambda *_: True)
    files = [picture(tmp_path, 1), picture(tmp_path, 2, (130, 500))]
    with mep.Session(sighted(family), resident=1.0, parallel=3) as session:
        options = GREEDY | {"max_tokens": 24}
        with session.engine.between_steps():
            streams = [
                session.conversation().stream("What?", images=shown, **options)
                for shown in (files[:1], files, files[1:])
            ]
        for stream in streams:
            stream.result()
    assert judged() == 3 and max(filter(None, widths)) > 1


def test_two_pictures_of_one_size_get_their_own_answers(family, sighted, judged, encoded, tmp_path):
    files = [picture(tmp_path, seed) for seed in (1, 2)]

    def replies(session):
        return [session.conversation().chat("What?", images=file, **GREEDY) for file in files]

    with mep.Session(sighted(family), resident=0.5, prompt_cache="1GB") as session:
        first, again = replies(session), replies(session)
    with mep.Session(sighted(family), resident=0.5, prompt_cache="1GB") as session:
        restarted = replies(session)
    assert judged() == 6 and first[0].tokens != first[1].tokens
    assert all(reply.stats.cached_tokens > 60 for reply in again + restarted)
    assert encoded == [file.name for file in files]
