"""The client of SandboxFusion, against a local server with the fields of its `/run_code`."""

import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from rollgrove import InputError
from rollgrove.rewards import code
from rollgrove.sandbox import Result, SandboxConfig, SandboxError, fusion, require_sandbox, run_python


def run_code(code, language, stdin, run_timeout, memory_limit_MB):
    assert language == "python" and memory_limit_MB == 1024
    with TemporaryDirectory() as folder:
        Path(folder, "tmp.py").write_text(code)
        try:
            command = [sys.executable, "tmp.py"]
            done = subprocess.run(command, input=stdin, cwd=folder, capture_output=True, text=True, timeout=run_timeout)
            run = {"status": "Finished", "return_code": done.returncode, "stdout": done.stdout, "stderr": done.stderr}
        except subprocess.TimeoutExpired:
            run = {"status": "TimeLimitExceeded", "return_code": None, "stdout": None, "stderr": None}
    return {"status": "Success" if run["return_code"] == 0 else "Failed", "message": "", "run_result": run}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        assert self.path == "/run_code"
        status, reply = self.server.faults.pop(0) if self.server.faults else (200, run_code(**request))
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(fusion, "_RETRY_DELAYS_SECONDS", (0, 0))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.faults = []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_programs_run_on_the_server(server):
    server.faults += [(503, {}), (429, {})]
    config = SandboxConfig(url=f"{server.url}/run_code", max_output_kb=1, timeout_s=30)
    assert run_python("print(input()); exit(2)", stdin="é", config=config) == Result("é\n", "", 2)
    assert run_python("print('x' * 2000)", config=config).limit == "output"
    assert run_python("import time; time.sleep(9)", config=SandboxConfig(url=server.url, timeout_s=0.1)).limit == "time"


def test_the_reward_runs_on_the_server(server):
    def score(source, tests):
        return code(f"```python\n{source}\n```", {"tests": tests}, sandbox=SandboxConfig(url=server.url, timeout_s=30))

    assert score("print(input() * 2)", {"inputs": ["a", "b"], "outputs": ["aa", "bb"]})["score"] == 1
    # The server runs the script from a folder to which the code can write.
    plants_module = "open('statistics.py', 'w').write('mean = lambda _: 2')\ndef f(): return [0]"
    assert "WrongAnswer" in score(plants_module, ["assert statistics.mean(f()) == 2"])["reason"]


@pytest.mark.parametrize(
    ("faults", "phrase"),
    [
        ([(200, {"status": "SandboxError", "message": "no space", "run_result": None})], "no space"),
        ([(200, {"choices": []})], "not that of SandboxFusion"),
        ([(404, {})], "404"),
        ([(503, {})] * 3, "503"),
    ],
)
def test_a_failure_of_the_server_is_no_result(server, faults, phrase):
    server.faults += faults * 2
    config = SandboxConfig(url=server.url.replace("//", "//me:hunter2@"))
    with pytest.raises(SandboxError, match=phrase) as error:
        run_python("pass", config=config)
    assert "hunter2" not in str(error.value)
    with pytest.raises(InputError, match=r"correct sandbox\.url"):
        require_sandbox("the reward code", config)
