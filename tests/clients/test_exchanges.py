"""Real clients against a scripted model. docs/contributing/testing.md says how to install them."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.pooling.folders import embedder
from tests.server.serving import PATIENCE, serving
from tests.talking import hermes, script, talker

pytestmark = pytest.mark.heavy

HERE = Path(__file__).parent
CLIENTS = "openai litellm pydantic_ai pydantic_ai_responses openai_agents llama_index langchain"
# Besides this, a client's environment is empty. litellm would fetch its table of prices.
OFFLINE = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "OPENAI_AGENTS_DISABLE_TRACING": "1"}


def answer_to(prompt):
    """The last answer shows that the whole conversation has come back."""
    if "Thanks." in prompt:
        is_whole = all(words in prompt for words in ("in Oban?", "drizzle", "It is wet."))
        return "You are welcome." if is_whole else "For what?"
    return "It is wet." if "drizzle" in prompt else hermes("Oban")


@pytest.mark.parametrize("streams_calls", [False, True])
@pytest.mark.parametrize("client", [*CLIENTS.split(), "vercel"])
def test_two_turns_and_a_tool_need_no_warning(client, streams_calls, tmp_path, monkeypatch):
    if "DUNNOCK_CLIENTS" not in os.environ:
        pytest.skip("needs the clients, in the folder that DUNNOCK_CLIENTS names")
    installed = Path(os.environ["DUNNOCK_CLIENTS"])
    command = [installed / "bin" / "python", HERE / "exchanges.py", client]
    if client == "vercel":  # Node looks for packages beside the script
        (tmp_path / "node_modules").symlink_to(installed / "node_modules")
        command = [shutil.which("node"), shutil.copy(HERE / "exchange.mjs", tmp_path)]
    settings = {"strict": True, "stream_tool_calls": streams_calls}
    with serving(talker(tmp_path / "model"), {"speculate": "off"}, **settings) as served:
        script(monkeypatch, served.llm.tokenizer, answer_to)
        output = subprocess.check_output(
            [*command, f"{served.server.url}/v1"], env=OFFLINE, timeout=PATIENCE
        )
    assert json.loads(output.splitlines()[-1]) == ["Oban", "It is wet.", "You are welcome."]


@pytest.mark.parametrize(
    "client", ["ollama", "anthropic", "langchain_ollama", "langchain_anthropic"]
)
def test_so_do_the_other_dialects_clients(client, tmp_path, monkeypatch):
    folders = {"tiny": talker(tmp_path / "model"), "vectors": embedder(tmp_path / "vectors")}
    with serving(folders, strict=True, api_key="dummy") as served:
        script(monkeypatch, served.llm.tokenizer, answer_to)
        command = [sys.executable, HERE / "dialects.py", client, served.server.url]
        output = subprocess.check_output(command, env={}, timeout=PATIENCE)
    assert json.loads(output.splitlines()[-1]) == ["Oban", "It is wet.", "You are welcome."]
