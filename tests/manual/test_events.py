"""The examples of events.md and callbacks.md."""

import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

from tests.support.recipes import ROOT, fenced
from tests.support.runs import probe


def test_the_slack_example_posts_a_failure_as_plain_text(rig, tmp_path, monkeypatch):
    posted = []

    class Webhook(BaseHTTPRequestHandler):
        def do_POST(self):
            posted.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()

    (script := tmp_path / "notify.py").write_text(fenced("events.md", "python")[0])
    run = rig(benchmarks=[probe("<!channel>")], notify=[sys.executable, str(script)])
    run.save(1), run.score({})
    run.queue.end(run.queue.active()[0], "failed")
    run.dispatch()
    with HTTPServer(("127.0.0.1", 0), Webhook) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("SLACK_WEBHOOK_URL", f"http://127.0.0.1:{server.server_port}/hook")
        run.log_events()
        server.shutdown()
    [message] = posted
    assert message["text"].startswith("failed at step 1") and "&lt;!channel&gt;" in message["text"]


def test_the_example_event_has_the_real_keys(rig):
    (run := rig(benchmarks=[probe()])).save(40)
    run.score({40: 0.61})
    assert run.log_events()[-1].keys() == json.loads(fenced("events.md", "json")[0]).keys()


def test_the_example_callback_is_the_real_stop_on_plateau():
    source = (ROOT / "callbacks/onsave/trainer/stop_on_plateau.py").read_text()
    assert source.partition('"""\n\n')[2].strip() == fenced("callbacks.md", "python")[-1].strip()
