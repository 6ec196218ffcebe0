"""A fake vLLM server that runs a real model, and lets tests inject faults. test_real_server.py tests real vLLM.

When it is run as a program, it takes vLLM's flags and records them in a file.
"""

import base64
import copy
import io
import json
import os
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import torch
from peft import PeftModel
from PIL import Image, ImageOps
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from rollgrove.model.vision.processor import load_processor

IMAGE_ROUTE = "/inference/v1/generate"


def load_model(folder):
    is_wrapper = hasattr(AutoConfig.from_pretrained(folder), "vision_config")
    return (AutoModelForImageTextToText if is_wrapper else AutoModelForCausalLM).from_pretrained(folder)


def decode_like_vllm(url):
    """vLLM puts a transparent image on white."""
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))).convert("RGBA")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


class FakeVllm(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, folder, port=0, processor_kwargs=None):
        """`processor_kwargs` stands for --mm-processor-kwargs, and with that for --enable-scale-out."""
        super().__init__(("127.0.0.1", port), Handler)
        self.model = load_model(folder)
        self.processor = None
        if processor_kwargs is not None:
            tokenizer = AutoTokenizer.from_pretrained(folder)
            self.processor = load_processor(str(folder), self.model.config, tokenizer, processor_kwargs, False)
        self.encoded_images = set()
        """The images whose outputs of the vision tower the scheduler takes to be cached."""
        self.dropped_images = set()
        """Those among them that a reload has dropped. vLLM's engine crashes on them."""
        self.skipped_lora_layers = ()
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
            self.load_adapter(body["lora_name"], body["lora_path"])
            return "Success"
        elif route == "/reset_encoder_cache":
            self.encoded_images.clear()
            self.dropped_images.clear()
        elif route == IMAGE_ROUTE and body:
            return self.generate_with_images(body)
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
            self.model = load_model(folder)
        self.dropped_images |= self.encoded_images

    @torch.no_grad()
    def load_adapter(self, name, folder):
        with LOADING:
            self.adapters[name] = PeftModel.from_pretrained(copy.deepcopy(self.model), folder)
        for weight_name, weight in self.adapters[name].named_parameters():
            if any(f"{layer}.lora_B" in weight_name for layer in self.skipped_lora_layers):
                weight.zero_()

    def generate_with_images(self, body):
        """Run the model's own processor, as vLLM does, and sample."""
        uuids = {part["uuid"] for part in body["content_parts"]}
        assert uuids.isdisjoint(self.dropped_images), "Encoder cache miss"
        self.encoded_images |= uuids
        images = [decode_like_vllm(part["url"]) for part in body["content_parts"]]
        prompt = self.expand_markers(body["token_ids"], images)
        inputs = self.process(images)
        del inputs["input_ids"], inputs["attention_mask"]
        if "mm_token_type_ids" in inputs:
            inputs["mm_token_type_ids"] = (torch.tensor([prompt]) == self.model.config.image_token_id).long()

        request = {"model": body["model"], "prompt": prompt, **body["sampling_params"]}
        choices = [self.complete(request, index, inputs) for index in range(request.get("n", 1))]
        for choice in choices:
            prompt_logprobs = choice.pop("prompt_logprobs")
            pairs = zip(choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=True)
            choice["logprobs"] = {"content": [{"token_id": token, "logprob": logprob} for token, logprob in pairs]}
        prompt_token_ids = prompt if body.get("return_token_ids") else None
        return {"choices": choices, "prompt_logprobs": prompt_logprobs, "prompt_token_ids": prompt_token_ids}

    def expand_markers(self, tokens, images):
        """Replace the first markers, one for each image. Any further marker stays a token."""
        marker = self.processor.tokenizer.convert_tokens_to_ids(str(self.processor.image_token))
        unplaced = list(images)
        prompt = []
        for token in tokens:
            is_image = token == marker and unplaced
            prompt += self.process([unplaced.pop(0)])["input_ids"][0].tolist() if is_image else [token]
        assert not unplaced
        return prompt

    def process(self, images):
        text = str(self.processor.image_token) * len(images)
        with LOADING:
            return self.processor(text=[text], images=[images], add_special_tokens=False, return_tensors="pt")

    def logits(self, model_name, prompt, sampled, image_inputs):
        model = self.adapters.get(model_name, self.model)
        if not image_inputs:
            return model(torch.tensor([prompt + sampled])).logits[0]
        with LOADING:  # Qwen-VL keeps the positions of its last prompt
            output = model(input_ids=torch.tensor([prompt]), **image_inputs, use_cache=True)
            if not sampled:
                return output.logits[0]
            continued = model(input_ids=torch.tensor([sampled]), cache=output["cache"])
        return torch.cat([output.logits[0], continued.logits[0]])

    @torch.no_grad()
    def complete(self, body, index, image_inputs=None):
        assert not self.asleep
        generator, prompt = torch.Generator().manual_seed(self.tokens + index), body["prompt"]
        tokens, logprobs = [], []
        while len(tokens) < body["max_tokens"] and not (tokens and tokens[-1] in body.get("stop_token_ids", ())):
            logits = self.logits(body["model"], prompt, tokens, image_inputs)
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
            for position, token in enumerate(prompt[1:] if "prompt_logprobs" in body else ())
        ]
        choice = {"index": index, "token_ids": tokens, "logprobs": {"token_logprobs": logprobs}}
        return choice | {"finish_reason": "length", "prompt_logprobs": [None, *prompt_logprobs]}


LOADING = threading.Lock()


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        route, size = self.path.partition("?")[0], int(self.headers.get("Content-Length", 0))
        body = json.loads(self.rfile.read(size) or "{}")
        self.server.calls.append((route, body))
        if route == IMAGE_ROUTE and self.server.processor is None:
            status, answer = 403, {"error": {"message": "Scale-out endpoints are disabled."}}
        else:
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
    processor_kwargs = json.loads(flags["mm-processor-kwargs"]) if "enable-scale-out" in flags else None
    FakeVllm(flags["model"], int(flags["port"]), processor_kwargs).serve_forever()
