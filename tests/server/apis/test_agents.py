"""Real coding agents and agent libraries. docs/agents.md says how to install them."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import dialects
import mlx.core as mx
import pytest
import seeing
import tiny
from huggingface_hub import hf_hub_download
from serving import serving

pytestmark = pytest.mark.clients
TESTS, ROOT = Path(__file__).parents[2], Path(__file__).parents[3]
QUESTION = "What does note.txt say?"
QUIET = {
    **dict.fromkeys(["DISABLE_TELEMETRY", "DISABLE_ERROR_REPORTING", "DISABLE_AUTOUPDATER"], "1"),
    **{
        f"OPENCODE_DISABLE_{what}": "1"
        for what in ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD", "SHARE")
    },
    "DO_NOT_TRACK": "1",
    "npm_config_offline": "true",
}
CODEX_QUIET = ["analytics.enabled", "feedback.enabled", "check_for_update_on_startup"]
CODEX_QUIET += ["features.plugins", "features.apps"]


def errand(client, note):
    """Its tool that reads a file, the arguments for that, and its own for one question."""
    if client == "claude":
        return "Read", {"file_path": str(note)}, ["-p", QUESTION]
    if client == "opencode":
        return "read", {"filePath": str(note)}, ["run", QUESTION]
    quiet = [word for name in CODEX_QUIET for word in ("-c", f"{name}=false")]
    own = [*quiet, "exec", "--skip-git-repo-check", QUESTION]
    return "exec_command", {"cmd": "cat note.txt"}, own


@pytest.fixture(scope="module", params=["qwen3_6", "gptoss"])
def wordy(request, tmp_path_factory):
    """With a real vocabulary, so that an agent's prompt is as long as it really is."""
    words = hf_hub_download(dialects.GRANITE, "tokenizer.json")
    folder = tmp_path_factory.mktemp("agents") / request.param
    return dialects.make(folder, request.param, words, max_position_embeddings=131072)


def launched(client, wordy, project, home, tool, arguments, own):
    """The agent's finished process, and the server's log."""
    assert shutil.which(client), f"{client} is not on the PATH"
    for folder in (user := project.with_name("user"), home):
        folder.mkdir()
    environment = QUIET | {"PATH": os.environ["PATH"], "HOME": str(user), "MEP_HOME": str(home)}
    environment["PYTHONPATH"] = os.pathsep.join(map(str, (TESTS, ROOT)))
    scripted = [sys.executable, TESTS / "scripted_mep.py", wordy.name, tool, json.dumps(arguments)]
    launch = ["launch", client, wordy, "--port", "0", "--budget", "2GB", "--speculation", "off"]
    done = subprocess.run(
        [*scripted, *launch, "--", *own],
        cwd=project,
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=600,
    )
    log = "".join(path.read_text() for path in home.rglob("launch-*.log"))
    print(done.stdout, done.stderr, log)
    return done, log


@pytest.mark.parametrize("client", ["claude", "codex", "opencode"])
def test_an_agent_looks_at_a_picture(client, tmp_path, home):
    words = hf_hub_download(dialects.GRANITE, "tokenizer.json")
    model = dialects.make(tmp_path / "qwen3_6", "qwen3_6", words, max_position_embeddings=131072)
    (project := tmp_path / "project").mkdir()
    tool, arguments, own = errand(client, file := seeing.picture(project, 1, (321, 200)))
    if client == "codex":
        tool, arguments = "view_image", {"path": str(file)}
    seeing.add_tower(model, **seeing.TINY)
    done, _ = launched(client, model, project, home, tool, arguments, own)
    assert done.returncode == 0 and "It is 321 wide." in done.stdout


@pytest.mark.parametrize("client", ["claude", "codex", "opencode"])
def test_an_agent_reads_a_file_and_answers(client, wordy, tmp_path, home):
    (project := tmp_path / "project").mkdir()
    (note := project / "note.txt").write_text("The password is walrus-4711\n")
    done, log = launched(client, wordy, project, home, *errand(client, note))
    assert done.returncode == 0 and "It says walrus-4711." in done.stdout
    statuses = re.findall(r"^\S+ \S+ [A-Z]+ /\S* (\S+)", log, re.MULTILINE)
    assert set(statuses) == {"200"} and "refused" not in log
    counts = re.findall(r"prompt (\d+) \((\d+) reused\)", log)
    first, second = sorted((int(prompt), int(reused)) for prompt, reused in counts)[-2:]
    assert second[1] >= first[0]
    assert [path.name for path in project.iterdir()] == ["note.txt"]


def follow_recipe(library, served):
    """Runs the program that the docs give for it."""
    recipes = re.findall(r"```py\n(.*?)```", (ROOT / "docs" / "agents.md").read_text(), re.S)
    (program,) = (recipe for recipe in recipes if f"from {library} import" in recipe)
    environment = {"OPENAI_BASE_URL": f"{served.url}/v1", "OPENAI_API_KEY": "none"}
    environment |= {"OPENAI_AGENTS_DISABLE_TRACING": "1", "HOME": os.environ["MEP_HOME"]}
    python = os.environ.get("MEP_CLIENTS_PYTHON", sys.executable)
    served.app.metrics.responses.clear()
    done = subprocess.run(
        [python, "-c", program], env=environment, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr
    assert set(served.app.metrics.responses) == {200}
    assert done.stdout.endswith("city='Porto' degrees=17\n")


@pytest.mark.parametrize("name", ["qwen3_6", "gptoss"])
@pytest.mark.parametrize("library", ["pydantic_ai", "agents"])
def test_a_library_runs_a_tool_and_returns_typed_output(library, name, server, script, say):
    weather = {"city": "Porto", "degrees": 17}
    say(name, "I need the tool.", "", [("get_temperature", {"city": "Porto"})])
    if library == "agents":
        say(name, "I have it.", json.dumps(weather))
    else:
        say(name, "I have it.", "", [("final_result", weather)])
    follow_recipe(library, server(name))
    assert re.search(r'<tool_response>\n17\n|<\|message\|>"17"', script.prompt)


@pytest.mark.parametrize("library", ["pydantic_ai", "agents"])
def test_a_library_with_real_granite(library):
    """Only the tool knows the temperature."""
    shards = os.environ.get("MEP_GRANITE_SHARDS")
    loading = {"bits": None if shards else 4, "sampling": "greedy", "threads": None}
    looping = {"break_loops": library == "pydantic_ai"}
    with serving(shards or dialects.GRANITE, loading, defaults=looping) as served:
        follow_recipe(library, served)


def run_client(program, *arguments, **more):
    """In the Python that has the libraries, with a home of its own and nothing to phone."""
    python = os.environ.get("MEP_CLIENTS_PYTHON", sys.executable)
    environment = QUIET | {"HOME": os.environ["MEP_HOME"], "HF_HUB_OFFLINE": "1"}
    command = [python, *program, *map(str, arguments)]
    done = subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=600, **more
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


LANGCHAIN = """
import sys
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_ollama import ChatOllama, OllamaLLM

@tool
def add(a: int, b: int) -> int:
    "Add two numbers."
    return a + b

model = ChatOllama(model="qwen3", base_url=sys.argv[1], validate_model_on_init=True)
print(model.invoke("Hi").content)
print(len(pieces := [piece.content for piece in model.stream("Hi")]) > 2, "".join(pieces))
model, messages = model.bind_tools([add]), [HumanMessage("1 + 2?")]
messages.append(model.invoke(messages))
messages.append(add.invoke(messages[-1].tool_calls[0]))
print(model.invoke(messages).content)
print(OllamaLLM(model="qwen3", base_url=sys.argv[1]).invoke("Hi"))
"""


def test_langchain_lists_chats_streams_and_calls_a_tool_as_with_ollama(server, say, script):
    for text in ("Hello.", "Hello again.", "", "Three.", "Bye."):
        say("qwen3", "", text, [] if text else [("add", {"a": 1, "b": 2})])
    printed = run_client(["-c", LANGCHAIN], server("qwen3").url)
    assert printed.splitlines() == ["Hello.", "True Hello again.", "Three.", "Bye."]
    assert "<tool_response>\n3\n" in script.turns[-2].prompt


def test_the_evaluation_harness_gets_the_models_own_log_likelihoods(precise, tmp_path):
    questions = [
        {"question": "The sky is", "choices": ["blue", "a loud noise"], "answer": 0},
        {"question": "Two and two make", "choices": ["soup", "four"], "answer": 1},
    ]
    (data := tmp_path / "questions.jsonl").write_text("\n".join(map(json.dumps, questions)))
    task = {"task": "mine", "dataset_path": "json", "output_type": "multiple_choice"}
    task |= {"dataset_kwargs": {"data_files": {"test": str(data)}}, "test_split": "test"}
    task |= {"doc_to_text": "question", "doc_to_choice": "choices", "doc_to_target": "answer"}
    (tmp_path / "mine.yaml").write_text(json.dumps(task))
    with serving(precise, {"resident": 0.5, "parallel": 2}) as served:
        settings = f"model=tiny,tokenizer={precise},base_url={served.url}/v1/completions"
        flags = ["--model", "local-completions", "--model_args", settings, "--batch_size", 3]
        flags += ["--tasks", "mine", "--include_path", tmp_path, "--log_samples"]
        run_client(["-m", "lm_eval"], *flags, "--output_path", tmp_path / "out", cwd=tmp_path)
    (samples,) = (tmp_path / "out").rglob("samples_*.jsonl")
    got = [float(r[0]) for line in samples.open() for r in json.loads(line)["filtered_resps"]]
    wanted, reference = [], tiny.resident(precise)
    for question in questions:
        for choice in question["choices"]:
            ids = mx.array(tiny.encode(f"{question['question']} {choice}"))
            logits = reference(ids[None, :-1])[0]
            scores = (logits - mx.logsumexp(logits, -1, keepdims=True))[
                mx.arange(len(ids) - 1), ids[1:]
            ]
            wanted.append(scores[len(tiny.encode(question["question"])) - 1 :].sum().item())
    print(got, wanted)
    assert got == pytest.approx(wanted, rel=1e-5)
