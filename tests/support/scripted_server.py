"""An OpenAI-compatible server whose answers come from `script.py` in the working directory.

    scripted_server.py MODEL (--port PORT | --uds PATH)

The script has `answer(prompt, times_asked_before)`, which gives text or an HTTP status, and for likelihood tasks
`is_likely(text)`, or `logprobs(tokens)` for a real model's.
A token is a character. Like vLLM, it wants the key in VLLM_API_KEY and the model's name, and
refuses a request that does not fit the context. Requests are appended to `requests.jsonl`.
"""

import argparse
import json
import os
import runpy
import socketserver
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler
from pathlib import Path


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path == "/v1/models":
            return self.reply(200, {"data": [{"id": given.model, "max_model_len": given.max_model_len}]})
        return self.reply(script.get("health", lambda: 200)() if self.path == "/health" else 404, {})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.headers["Authorization"] != f"Bearer {os.environ['VLLM_API_KEY']}":
            return self.reply(401, {"error": "Unauthorized"})
        field = {"/v1/chat/completions": "messages", "/v1/completions": "prompt"}.get(self.path)
        if body["model"] != given.model or field not in body:
            return self.reply(404, {"error": "no such model or route"})
        prompt = "".join(map(chr, body["prompt"])) if isinstance(body.get("prompt"), list) else body[field]
        if field == "messages":
            prompt = "".join(message["content"] + "\n" for message in prompt)
        if len(prompt) + body["max_tokens"] > given.max_model_len:
            return self.reply(400, {"error": "the request is longer than the context"})
        if "allowed_token_ids" in body:
            return self.reply(200, {"choices": [likelihoods_by_token([*body["prompt"], *body["allowed_token_ids"]])]})
        with lock, Path("requests.jsonl").open("a") as log:
            print(json.dumps({**body, "text": prompt}), file=log)
            asked[prompt] += 1
            times = asked[prompt] - 1
        if body.get("echo"):
            return self.reply(200, {"choices": [likelihoods(prompt)]})
        if isinstance(text := script["answer"](prompt, times), int):
            return self.reply(text, {"error": "a scripted failure"})
        for stop in body.get("stop", []):
            text = "".join(text.partition(stop)[: 2 if body.get("return_token_ids") else 1])
        reason, text = "length" if len(text) > body["max_tokens"] else "stop", text[: body["max_tokens"]]
        choice = {"message": {"content": text}} if field == "messages" else {"text": text}
        if body.get("return_token_ids"):
            has_ended = reason == "stop" and not any(stop in text for stop in body["stop"])
            choice["token_ids"] = [*map(ord, text), *body["stop_token_ids"][:has_ended]]
        return self.reply(200, {"choices": [{**choice, "finish_reason": reason}]})

    def reply(self, status, body):
        content = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *arguments):
        pass


def likelihoods(prompt):
    """The first token has no likelihood, and the last is the one that was generated."""
    if "logprobs" in script:
        return {"logprobs": script["logprobs"]([*map(ord, prompt)])}
    own = [None, *[-0.5 if script["is_likely"](prompt) else -4.0] * (len(prompt) - 1), -99.0]
    return {"logprobs": {"token_logprobs": own, "top_logprobs": [None, *[{"best": -0.5}] * len(prompt)]}}


def likelihoods_by_token(tokens):
    """As vLLM answers a request that allows one next token. Token 0 is the likeliest."""
    own = -0.5 if script.get("is_likely", bool)("".join(map(chr, tokens))) else -4.0
    steps = [{"0": {"logprob": -0.5}, str(token): {"logprob": own}} for token in tokens[1:-1]]
    last = {"token_id:0": -0.5, f"token_id:{tokens[-1]}": own}
    return {"prompt_logprobs": [None, *steps], "logprobs": {"top_logprobs": [last]}}


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("--port", type=int)
    parser.add_argument("--uds")
    parser.add_argument("--max-model-len", type=int)
    given = parser.parse_known_args()[0]
    config = json.loads(Path(given.model, "config.json").read_bytes())
    script, asked, lock = runpy.run_path("script.py"), Counter(), threading.Lock()
    if given.max_model_len in (None, -1):  # `room` stands for memory that holds less than the context
        given.max_model_len = script.get("room", config["max_position_embeddings"])
    socketserver.TCPServer.request_queue_size = 2048
    kind = socketserver.ThreadingUnixStreamServer if given.uds else socketserver.ThreadingTCPServer
    kind(given.uds or ("127.0.0.1", given.port), Handler).serve_forever()
