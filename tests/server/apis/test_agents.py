"""Real coding agents and agent libraries. docs/agents.md says how to install them."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import dialects
import pytest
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


@pytest.mark.parametrize("client", ["claude", "codex", "opencode"])
def test_an_agent_reads_a_file_and_answers(client, wordy, tmp_path, home):
    assert shutil.which(client), f"{client} is not on the PATH"
    for folder in (project := tmp_path / "project", user := tmp_path / "user", home):
        folder.mkdir()
    (note := project / "note.txt").write_text("The password is walrus-4711\n")
    tool, arguments, own = errand(client, note)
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
