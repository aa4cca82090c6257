"""Servers for benchmark jobs, and a model folder for the scripted one."""

import json
import sys
from pathlib import Path

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

from onsave.benchmarks.revision import Revision

SCRIPTED_FILE = Path(__file__).with_name("scripted_server.py")
SCRIPTED = [sys.executable, str(SCRIPTED_FILE), "{model}", "--port", "{port}"]
TRANSFORMERS = [str(Path(sys.executable).with_name("transformers")), "serve", "{model}", "--port", "{port}"]
TRANSFORMERS += ["--host", "127.0.0.1", "--device", "cpu"]


def scripted_model(script, context=32768):
    """Writes the server's script, and a model without weights whose tokens are ASCII characters."""
    Path("script.py").write_text(script)
    (folder := Path("a model").absolute()).mkdir(exist_ok=True)
    tokenizer = Tokenizer(models.WordLevel({chr(code): code for code in range(128)}, unk_token="\0"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated"), decoders.Fuse()
    tokenizer.save(str(folder / "tokenizer.json"))
    template = "{% for message in messages %}{{ message.content + '\n' }}{% endfor %}"
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "\4", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "config.json").write_text(json.dumps({"max_position_embeddings": context}))
    return Revision(str(folder), "", 1, {"context_length": context, "chat_template": True})


def requests_received():
    return [json.loads(line) for line in Path("requests.jsonl").read_text().splitlines()]


def install_scripted_vllm():
    """An environment in the working directory, whose `vllm serve` is the scripted server."""
    (package := Path(".venv-vllm/site/vllm/entrypoints/cli").absolute()).mkdir(parents=True)
    (package.parents[1] / "__init__.py").touch()
    code = f"runpy.run_path({str(SCRIPTED_FILE)!r}, run_name='__main__')"
    (package / "main.py").write_text(f"import runpy, sys; assert sys.argv.pop(1) == 'serve'; {code}")
    (python := Path(".venv-vllm/bin/python").absolute()).parent.mkdir()
    python.write_text(f"#!/bin/sh\nPYTHONPATH='{package.parents[2]}' exec '{sys.executable}' \"$@\"\n")
    python.chmod(0o755)
    return python
