"""The harnesses' client against the scripted server, and the rules for what is graded."""

import importlib
import json
import socket
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from onsave.evaluate.harnesses.harness import SCRIPTS
from onsave.evaluate.server import custom_command
from tests.support.serving import SCRIPTED, requests_received, scripted_model
from tests.support.waiting import wait_until

CHARACTERS = SimpleNamespace(encode=lambda text, **_: list(text.encode()), bos_token_id=None)


@pytest.fixture
def scripts(project, monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)
    return SimpleNamespace(**{name: importlib.import_module(f"onsave_{name}") for name in ("answers", "client")})


@pytest.fixture
def client_of(scripts, monkeypatch):
    """Starts a server with this script, and gives a client."""
    servers = []

    def is_listening(port):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    def start(script, in_flight=4, tokenizer=CHARACTERS):
        command = custom_command(SCRIPTED, model := scripted_model(script, context=40).model)
        servers.append(subprocess.Popen(command.argv, env={"VLLM_API_KEY": "key"}))
        wait_until(lambda: is_listening(command.port))
        server = {"url": command.base_url, "socket": None, "model": model, "context": 40, "in_flight": in_flight}
        return scripts.client.Client(server, Path.cwd(), tokenizer)

    monkeypatch.setenv("ONSAVE_SERVER_KEY", "key")
    yield start
    for server in servers:
        server.kill()
        server.wait()


@pytest.fixture
def question(scripts):
    return lambda prompt, max_tokens=None, stop=(): scripts.client.Question(prompt, prompt, 0, max_tokens, stop, {})


@pytest.mark.parametrize(
    ("prompt", "text", "graded"),
    [
        ("q", " 5 ", " 5 "),
        ("q", "<think>4</think>\n5", "5"),
        ("q", "<think>3</think>4</think>5", "5"),
        ("q <think>\n", "4</think>5", "5"),
        ("q <think>\n", "4", ""),
        ("q", "\n<think>4", ""),
        ("q <think>\n\n</think>\n", "5", "5"),
        ("q", "<think>4 Q:</think>5 Q: 6", "5 "),
        ("q", "<think>4</think> 5 Q: <think>6</think> 7", "5 "),
        ("q", "5 Q: <think>6</think> 7", "5 "),
        ("q", "4</think>5", "5"),
    ],
)
def test_only_the_text_after_the_reasoning_is_graded(scripts, prompt, text, graded):
    assert scripts.answers.final_answer(prompt, text, ["Q:", ""]) == graded


def test_stop_strings_do_not_end_the_reasoning_and_cut_off_answers_are_counted(client_of, question):
    client = client_of("def answer(prompt, times): return '<think>\\n4</think>5\\n' * 9 if prompt == 'a' else '6' * 50")
    answers = client.generate([question("a", 19, ["\n"]), question("b", 3, ["\n"]), question("c" * 30, 20)])
    assert answers == ["5", "666", "6" * 10]  # the last is what the context has room for
    assert json.loads(Path("answers.json").read_bytes()) == {"format": 1, "answers": 3, "truncated": 2}


def test_as_many_requests_are_in_flight_as_the_server_is_to_get(client_of, question):
    script = "import threading; full = threading.Barrier(300)\ndef answer(prompt, times): full.wait(120); return prompt"
    prompts = [str(number) for number in range(600)]
    assert client_of(script, in_flight=300).generate([question(prompt) for prompt in prompts]) == prompts


@pytest.mark.slow
def test_a_failed_request_is_repeated_and_never_becomes_an_answer(client_of, question):
    client = client_of("def answer(prompt, times): return 'fine' if prompt == '503' and times else int(prompt)")
    assert client.generate([question("503")]) == ["fine"]
    for prompt, message in {
        "500": "status 500",
        "400": "status 400",
        "200": "status 200",
        "9" * 40: "40 tokens",
    }.items():
        with pytest.raises(SystemExit, match=f"there is no score.*{message}"):
            client.generate([question("503"), question(prompt)])
    assert [request["text"] for request in requests_received()].count("400") == 1


def test_the_first_token_is_not_doubled(client_of, question):
    tokenizer = SimpleNamespace(encode=lambda text, **_: [1, *text.encode()], bos_token_id=1, bos_token="<s>")
    client = client_of("def answer(prompt, times): return prompt", tokenizer=tokenizer)
    assert client.generate([question("<s>a"), question("b")]) == ["a", "b"]


def test_a_likelihood_is_that_of_the_continuation_alone(client_of):
    client = client_of("def is_likely(text): return text.endswith('ab')")
    pairs = [(list(b"xyz"), list(b"ab")), (list(b"x" * 99), list(b"abc"))]
    assert client.likelihoods(pairs) == [(-1.0, True), (-12.0, False)]
