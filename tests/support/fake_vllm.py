"""A fake vLLM server that runs a real model, and lets tests inject faults. test_real_server.py tests real vLLM.

When it is run as a program, it takes vLLM's flags and records them in a file.
"""

import copy
import json
import os
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM


class FakeVllm(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, folder, port=0):
        super().__init__(("127.0.0.1", port), Handler)
        self.model = AutoModelForCausalLM.from_pretrained(folder)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.calls = []
        self.tokens = 0
        self.asleep = False
        self.context = 4096
        self.fault = lambda route, body: None
        """A hook for each request. If it returns a status and a body, those are the response."""
        self.adapters = {}
        self.released = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.released.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        pass

    def generation_requests(self):
        """Return the bodies of the requests for samples. Only those have a `seed` key."""
        return [body for route, body in self.calls if route == "/v1/completions" and "seed" in body]

    def answer(self, route, body):
        if route in ("/sleep", "/wake_up"):
            self.asleep = route == "/sleep"
        elif route == "/collective_rpc":
            self.reload(body["kwargs"]["weights_path"])
        elif route == "/v1/load_lora_adapter" and body:
            with LOADING:
                self.adapters[body["lora_name"]] = PeftModel.from_pretrained(
                    copy.deepcopy(self.model), body["lora_path"]
                )
            return "Success"
        elif route == "/v1/unload_lora_adapter":
            del self.adapters[body["lora_name"]]
        elif route == "/v1/completions":
            return {"choices": [self.complete(body, index) for index in range(body.get("n", 1))][::-1]}
        elif route == "/metrics":
            return f'vllm:generation_tokens_total{{engine="0"}} {self.tokens}.0\n'
        known = {"/v1/models": {"data": [{"id": "fake", "max_model_len": self.context}]}}
        return known.get(route, {"is_sleeping": self.asleep})

    def reload(self, folder):
        with LOADING:
            self.model = AutoModelForCausalLM.from_pretrained(folder)

    @torch.no_grad()
    def complete(self, body, index):
        assert not self.asleep
        generator, prompt = torch.Generator().manual_seed(self.tokens + index), body["prompt"]
        tokens, logprobs = [], []
        while len(tokens) < body["max_tokens"] and not (tokens and tokens[-1] in body.get("stop_token_ids", ())):
            logits = self.adapters.get(body["model"], self.model)(torch.tensor([prompt + tokens])).logits[0]
            last = logits[-1] / body["temperature"]
            allowed = torch.tensor(
                body.get("allowed_token_ids") or last.topk(body["top_k"] or len(last)).indices.tolist()
            )
            last = torch.full_like(last, -torch.inf).index_copy(0, allowed, last[allowed]).log_softmax(-1)
            tokens.append(int(torch.multinomial(last.exp(), 1, generator=generator)))
            logprobs.append(float(last[tokens[-1]]))
            self.tokens += 1
        prompt_logprobs = [
            {token: {"logprob": float(logits[position].log_softmax(-1)[token])}}
            for position, token in enumerate(prompt[1:])
        ]
        choice = {"index": index, "token_ids": tokens, "logprobs": {"token_logprobs": logprobs}}
        return choice | {"finish_reason": "length", "prompt_logprobs": [None, *prompt_logprobs]}


LOADING = threading.Lock()


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        route, size = self.path.partition("?")[0], int(self.headers.get("Content-Length", 0))
        body = json.loads(self.rfile.read(size) or "{}")
        self.server.calls.append((route, body))
        status, answer = self.server.fault(route, body) or (200, self.server.answer(route, body))
        content = (answer if isinstance(answer, str) else json.dumps(answer)).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST

    def log_message(self, *_):
        pass


def main():
    flags = dict(argument.removeprefix("--").partition("=")[::2] for argument in sys.argv[1:])
    if "crash" in flags:
        raise ValueError("no such flag: --crash")
    Path(f"server-{os.getpid()}.json").write_text(
        json.dumps(
            {
                "flags": flags,
                "env": {name: os.environ[name] for name in os.environ if name.startswith(("VLLM_", "DO_NOT"))},
            }
        )
    )
    FakeVllm(flags["model"], int(flags["port"])).serve_forever()
