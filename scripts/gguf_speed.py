"""mep beside llama.cpp on one GGUF file that is larger than the free memory. Linux only.

    CMAKE_ARGS=-DGGML_NATIVE=ON pip install --no-binary llama-cpp-python llama-cpp-python gguf
    python scripts/traced_gguf.py FILE.gguf TURNS/*.npz
    mep shard FILE.gguf -o SHARDS
    python scripts/gguf_speed.py FILE.gguf SHARDS --check TURNS/*.npz
    python scripts/gguf_speed.py FILE.gguf SHARDS

A process holds all the memory but `--free`. Each contender in turn then starts with its files out
of the page cache, reads one prompt and replies greedily. Bytes read are the kernel's count for its
process. With `--check` nothing is held or timed: it says how each one's routing compares with the
trace.
"""

import argparse
import contextlib
import ctypes
import json
import logging
import mmap
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from subprocess import PIPE
from typing import Any

import numpy as np
import psutil

STEP = 2**26  # Bytes that the holder takes at a time.
DANGER = 3 * 10**8  # With less than this available, the holder lets go and the run is void.
Reply = Callable[[int, int], Iterator[int]]  # From the lengths of the prompt and the reply.


def available() -> int:
    return int(psutil.virtual_memory().available)


def hold(free: int, seconds: float) -> None:
    deadline, parent, held = time.monotonic() + seconds, os.getppid(), []
    while available() > free + STEP // 2:
        held.append(piece := mmap.mmap(-1, STEP, mmap.MAP_PRIVATE))
        if sys.platform == "linux":
            piece.madvise(mmap.MADV_HUGEPAGE)
        np.frombuffer(piece, np.uint8)[:: mmap.PAGESIZE] = 1
    print(flush=True)
    while time.monotonic() < deadline and os.getppid() == parent and available() > DANGER:
        time.sleep(0.2)


@contextlib.contextmanager
def llama_cpp_contender(file: Path, routed: Path | None) -> Iterator[Reply]:
    import llama_cpp as llama

    logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
    llama.llama_backend_init()
    loading, settings = llama.llama_model_default_params(), llama.llama_context_default_params()
    loading.use_extra_bufts = False  # --no-repack. It would copy the experts into memory.
    settings.n_ctx = 1024
    settings.n_threads = settings.n_threads_batch = psutil.cpu_count()
    chosen: dict[int, list[np.ndarray]] = {}
    if routed:
        settings.cb_eval = llama.ggml_backend_sched_eval_callback(_recorder(chosen))
    model = llama.llama_model_load_from_file(bytes(file), loading)
    context = llama.llama_init_from_model(model, settings)
    size = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))

    def reply(prompt: int, length: int) -> Iterator[int]:
        ids = list(range(prompt))
        for _ in range(length):
            array = (llama.llama_token * len(ids))(*ids)
            assert llama.llama_decode(context, llama.llama_batch_get_one(array, len(ids))) == 0
            logits = np.ctypeslib.as_array(llama.llama_get_logits_ith(context, -1), (size,))
            yield from (ids := [int(logits.argmax())])

    yield reply
    if routed:
        # Its last layer computes only the prompt's last token.
        np.savez(routed, experts=[np.concatenate(chosen[n]) for n in sorted(chosen)[:-1]])


def _recorder(chosen: dict[int, list[np.ndarray]]) -> Callable[[int, bool, int], bool]:
    """Keeps each layer's experts, from the best down, as llama.cpp computes its graph."""
    from llama_cpp._ggml import libggml as ggml
    from traced_gguf import EXPERTS, SHAPE

    ggml.ggml_get_name.restype = ctypes.c_char_p
    ggml.ggml_get_data.restype = ctypes.POINTER(ctypes.c_int32)

    def watch(address: int, asking: bool, _: int) -> bool:
        tensor = ctypes.c_void_p(address)
        name, _, layer = ggml.ggml_get_name(tensor).decode().partition("-")
        if asking:
            return name == "ffn_moe_argsort" and layer.isdigit()
        rows = np.ctypeslib.as_array(ggml.ggml_get_data(tensor), (ggml.ggml_nrows(tensor), EXPERTS))
        chosen.setdefault(int(layer), []).append(rows[:, : SHAPE["num_experts_per_tok"]].copy())
        return True

    return watch


@contextlib.contextmanager
def mep_contender(shards: Path, options: dict[str, Any], routed: Path | None) -> Iterator[Reply]:
    from traced_gguf import text

    import mlx_expert_pager as mep

    def reply(prompt: int, length: int) -> Iterator[int]:
        stream = session.complete("".join(map(text, range(prompt))), max_tokens=length)
        for chunk in stream:
            yield from map(int, chunk.text.replace("<", "").split(">")[:-1])
        print(stream.result().stats, file=sys.stderr)

    with mep.Session(shards, sampling="greedy", trace=routed, **options) as session:
        yield reply


def contend(args: argparse.Namespace) -> None:
    def now() -> tuple[float, ...]:
        process: Any = psutil.Process()  # Only on Linux does it count reads from disk.
        return time.perf_counter(), process.io_counters().read_bytes, *process.cpu_times()[:2]

    marks, tokens = [now()], []
    with (
        mep_contender(args.shards, args.options, args.routed)
        if args.role == "mep"
        else llama_cpp_contender(args.file, args.routed)
    ) as reply:
        marks.append(now())
        for token in reply(args.prompt_tokens, args.tokens + 1):
            marks.append(now())
            tokens.append(token)
    assert tokens == [args.prompt_tokens + n for n in range(args.tokens + 1)], tokens
    print(json.dumps(marks))


def start(role: str, *more: str, **options: Any) -> "subprocess.Popen[str]":
    command = [sys.executable, *sys.argv, "--role", role, *more]
    return subprocess.Popen(command, stdout=PIPE, text=True, **options)


def run(role: str, *more: str) -> np.ndarray:
    """The time, bytes read, user and system time: at the start, once loaded, and at each token."""
    with tempfile.TemporaryDirectory() as home:  # So that mep has learned nothing.
        output, _ = (
            process := start(role, *more, env=os.environ | {"MEP_HOME": home})
        ).communicate()
    if process.returncode:
        sys.exit(f"{role} failed.")
    return np.array(json.loads(output))


def check(args: argparse.Namespace) -> None:
    from traced_gguf import routing

    wanted = np.sort(routing(args.check)[:, : args.prompt_tokens + args.tokens])
    for name in args.contenders:
        with tempfile.TemporaryDirectory() as folder:
            run(name, "--routed", file := f"{folder}/routed.npz")
            got = np.sort(np.load(file)["experts"][:, : wanted.shape[1]])
        same = (got == wanted[: len(got)]).all(axis=-1)
        print(f"{name}: {same.sum()} of {same.size} choices are the trace's")


def race(args: argparse.Namespace) -> None:
    from mlx_expert_pager.measure.disk import evict, read_rate

    files = [args.file, *args.shards.rglob("*.safetensors")]
    evict(files)
    print(f"The disk reads {read_rate(files) / 1e9:.2f} GB/s.")
    holder, speeds = start("holder"), {}
    try:
        assert holder.stdout and holder.stdout.readline(), "the holder did not start"
        for name in args.contenders:
            evict(files)
            free, marks = available(), run(name)
            if holder.poll() is not None:
                sys.exit("The holder let go, for lack of time or of memory. The run is void.")
            load, prefill, decode = np.diff(marks[[0, 1, 2, -1]], axis=0)
            speeds[name] = np.array([args.tokens / decode[0], args.prompt_tokens / prefill[0]])
            half = args.tokens // 2
            print(
                f"{name}, with {free / 1e9:.2f} GB free:\n"
                f"  loading   {load[0]:.1f} s, {load[1] / 1e9:.1f} GB read\n"
                f"  prefill   {speeds[name][1]:.2f} tokens/s, {prefill[1] / 1e9:.1f} GB read\n"
                f"  decoding  {speeds[name][0]:.2f} tokens/s, "
                f"{decode[1] / args.tokens / 1e6:.0f} MB read a token; "
                f"{half / (marks[-1, 0] - marks[-1 - half, 0]):.2f} tokens/s in the second half\n"
                f"  a token   {decode[0] / args.tokens:.2f} s, with {decode[2] / args.tokens:.2f} "
                f"core-seconds in the program and {decode[3] / args.tokens:.2f} in the kernel",
                flush=True,
            )
    finally:
        holder.kill()
        holder.wait()
    if len(speeds) == 2:
        ratios = speeds["mep"] / speeds["llama.cpp"]
        print(f"mep: {ratios[0]:.2f} x llama.cpp's decoding, {ratios[1]:.2f} x its prefill")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    both = ["llama.cpp", "mep"]
    parser.add_argument("file", type=Path, help="from traced_gguf.py")
    parser.add_argument("shards", type=Path, help="of that file")
    parser.add_argument("--free", type=float, default=8, help="GB")
    parser.add_argument("--prompt-tokens", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=96)
    parser.add_argument("--contenders", nargs="+", choices=both, default=both)
    parser.add_argument("--options", type=json.loads, default={}, help="for mep's Session, as JSON")
    parser.add_argument("--hold-seconds", type=float, default=900, help="at most")
    parser.add_argument("--check", type=Path, nargs="+", metavar="TRACE")
    parser.add_argument("--role", help=argparse.SUPPRESS)
    parser.add_argument("--routed", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.free < 2:
        parser.error("--free must be at least 2")
    if not args.role:
        return check(args) if args.check else race(args)
    # If memory does run out, the kernel ends these processes and nobody else's.
    Path("/proc/self/oom_score_adj").write_text("1000")
    if args.role == "holder":
        return hold(int(args.free * 1e9), args.hold_seconds)
    contend(args)


if __name__ == "__main__":
    main()
