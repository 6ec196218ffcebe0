"""`rollgrove serve`: the real command, called by the real `openai` client."""

import contextlib
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import openai
import pytest
import torch
from peft import PeftModel
from support.chat_models import CHATML, HELLO, byte_tokenizer, save_chat_model
from support.models import save_tiny, tiny_tokenizer
from support.vision_models import noise_image, noise_png, save_tiny_vlm, tiny_vlm, vlm_source
from transformers import AutoModelForCausalLM, AutoTokenizer

import rollgrove
from rollgrove import InputError
from rollgrove.api import serving
from rollgrove.checkpoint.state import read_weights_into
from rollgrove.config.load import load_for_serving
from rollgrove.episodes.endpoint.access import KEY_VARIABLE
from rollgrove.preflight import serving as preflight
from rollgrove.utils.data_uris import to_data_uri

STORED = Path(__file__).parents[2] / "stored"
SUM = [{"role": "user", "content": "12+30="}]


@pytest.fixture(autouse=True)
def no_key(monkeypatch):
    monkeypatch.delenv(KEY_VARIABLE, raising=False)


@contextlib.contextmanager
def served(*arguments, key="any", stop=signal.SIGTERM, module="rollgrove"):
    """Run the command. What it has printed is in `output`, all of it after the block."""
    command = [sys.executable, "-m", module, "serve", *map(str, arguments), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            output = ""
            while not (ready := re.search(r"Ready at (http://127\.0\.0\.1:\d+/v1)", output)):
                line = process.stdout.readline()
                assert line, output
                output += line
            with openai.OpenAI(base_url=ready[1], api_key=key, max_retries=0, timeout=60) as client:

                def chat(messages=SUM, **settings):
                    return client.chat.completions.create(model="any", messages=messages, **settings)

                server = SimpleNamespace(client=client, chat=chat, output=output)
                yield server
                process.send_signal(stop)
                server.output += process.stdout.read()
            assert process.wait(30) == 128 + stop
            assert "Traceback" not in server.output
        finally:
            process.kill()


def texts(completion):
    return [choice.message.content for choice in completion.choices]


def greedy(folder, messages=SUM, model=None):
    """Return the reply of `transformers`, with at most 12 tokens."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = model or AutoModelForCausalLM.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    tokens = model.generate(prompt, attention_mask=torch.ones_like(prompt), do_sample=False, max_new_tokens=12)
    return tokenizer.decode(tokens[0, prompt.shape[1] :], skip_special_tokens=True)


def test_a_model_is_sampled_with_the_settings_of_each_request(model_folder, warm_start):
    expected = greedy(model_folder)
    with served(model_folder, "--max-context-tokens", 48, "model.device=cpu", stop=signal.SIGINT) as server:
        chat = server.chat
        for settings in ({"temperature": 0}, {"top_p": 0}, {"top_p": 1e-9}, {"extra_body": {"top_k": 1}}):
            assert texts(chat(max_tokens=12, **settings)) == [expected]
        stop = expected[3:5]
        assert texts(chat(max_tokens=12, temperature=0, stop=stop)) == [expected.partition(stop)[0]]

        sampled = texts(chat(n=4, seed=-1))
        assert len(set(sampled)) == 4
        assert sampled == texts(chat(n=4, seed=-1, extra_body={"top_k": 10**30})) != texts(chat(n=4, seed=2))
        assert texts(chat(n=4)) != texts(chat(n=4))
        streamed = [""] * 4
        for chunk in chat(n=4, seed=-1, stream=True):
            streamed[chunk.choices[0].index] += chunk.choices[0].delta.content or ""
        assert streamed == sampled

        def ask(number):
            return texts(chat([{"role": "user", "content": "1" * number}], temperature=0, max_tokens=12))[0]

        with ThreadPoolExecutor(4) as pool:
            replies = list(pool.map(ask, (1, 5, 9, 13)))
        assert replies == [greedy(model_folder, [{"role": "user", "content": "1" * n}]) for n in (1, 5, 9, 13)]

        assert chat(temperature=0, max_tokens=10**6).usage.total_tokens <= 48
        assert chat(temperature=1e300, max_tokens=2, logit_bias={"5": 1}).choices
        assert chat(max_tokens=1, logit_bias={"5": 1}).choices
        with pytest.raises(openai.BadRequestError, match="maximum context length is 48"):
            chat([{"role": "user", "content": "1" * 48}], stream=True)
        with pytest.raises(openai.BadRequestError, match="temperature must be"):
            chat(temperature=1e-40, stream=True)
        for headers in ({"Origin": "https://page.example"}, {"Host": "page.example"}):
            with pytest.raises(openai.PermissionDeniedError):
                chat(extra_headers=headers)
    assert server.output.count("logit_bias") == 1


def test_a_stream_begins_at_once_and_ends_when_its_client_leaves(tmp_path, warm_start):
    """The model never ends a reply, and the cache has room for one. An uncancelled reply would block all others."""
    tokenizer = tiny_tokenizer(chat=False)
    tokenizer.eos_token = None
    save_tiny(tmp_path, max_position_embeddings=10**5, eos_token_id=None)
    (tmp_path / "chat_template.jinja").unlink()
    tokenizer.save_pretrained(tmp_path)
    with served(tmp_path, "--max-context-tokens", 10**5, f"rollout.cache_tokens={10**5}", "model.device=cpu") as server:
        for _ in range(2):
            with server.chat(stream=True, seed=0, timeout=10) as stream:
                pieces = (chunk for chunk in stream if chunk.choices[0].delta.content)
                assert all(next(pieces).choices[0].finish_reason is None for _ in range(3))
        with pytest.raises(openai.BadRequestError, match="the tokenizer has no chat template"):
            server.chat(SUM * 2)
        unfinished = server.chat(stream=True)  # The server must stop in the middle of it.
    unfinished.close()
    assert "a request must have one message" in server.output


def test_thinking_stop_strings_and_tools_behind_a_key(tmp_path, warm_start, monkeypatch):
    tools = [{"type": "function", "function": {"name": "f", "description": "", "parameters": {}}}]
    tokenizer = byte_tokenizer(CHATML.partition("{% endif %}")[2])  # Tools are then described in words.
    prompt = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True, tokenize=False)
    folder = save_chat_model(tmp_path, tokenizer, ["[p]é[/p]yes.no<|im_end|>"], prompt)
    monkeypatch.setenv(KEY_VARIABLE, "sk-hidden")
    overrides = ["rollout.thinking_tags=['[p]', '[/p]']", "rollout.stop=['.']", "model.device=cpu"]
    with served(folder, *overrides, "--verbose", key="sk-hidden") as server:
        deltas = [chunk.choices[0].delta for chunk in server.chat(HELLO, temperature=0, stream=True)]
        assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == "é"
        assert "".join(delta.content or "" for delta in deltas) == "yes."
        plain = server.chat(HELLO, max_tokens=1, extra_headers={"Host": "proxy.example"})
        assert server.chat(HELLO, max_tokens=1, tools=tools).usage.prompt_tokens > plain.usage.prompt_tokens
        with pytest.raises(openai.AuthenticationError):
            server.client.with_options(api_key="sk-hidde").models.list()
    assert "sk-hidde" not in server.output


def test_a_checkpoint_needs_no_data_or_code_and_has_the_runs_system_prompt(project, model_folder, warm_start):
    project.train("data.system_prompt='777'", "data.prompt_template='{prompt}1'", "train.lr=0.1", "checkpoint.every=2")
    for name in ("train.jsonl", "rewards.py"):
        Path(name).unlink()
    system = [{"role": "system", "content": "777"}, *SUM]
    own_system = [{"role": "system", "content": "1"}, *SUM]
    assert greedy("run/model", system) != greedy(model_folder, system)
    with served("run:2") as server:
        default, same, own = (server.chat(each, temperature=0, max_tokens=12) for each in (SUM, system, own_system))
    assert texts(default) == texts(same) == [greedy("run/model", system)]
    assert default.usage == same.usage
    assert own.usage.prompt_tokens == same.usage.prompt_tokens - 2
    assert "data.prompt_template is not applied" in server.output


def assert_serves(trained, start, *arguments):
    """Check the command's reply to a prompt on which the model `trained` differs from the one in the folder `start`."""
    base = AutoModelForCausalLM.from_pretrained(start)
    prompts = ([{"role": "user", "content": f"{number}+1="}] for number in range(100))
    prompt = next(each for each in prompts if greedy(start, each, trained) != greedy(start, each, base))
    with served(*arguments) as server:
        assert texts(server.chat(prompt, temperature=0, max_tokens=12)) == [greedy(start, prompt, trained)]


def test_a_lora_run_of_the_first_release(tmp_path, warm_start):
    shutil.copytree(STORED / "49cc34d", tmp_path, dirs_exist_ok=True)
    start = tmp_path / "start"
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(start), tmp_path / "finished/adapter")
    assert_serves(model, start, tmp_path / "finished")


def test_a_checkpoint_of_a_python_object_needs_its_first_model(warm_start):
    checkpoint = max(STORED.glob("format-1/run/checkpoints/*"))
    start = STORED / "format-1/start"
    with pytest.raises(InputError, match=r"Add model\.path=FOLDER"):
        rollgrove.serve(checkpoint, port=0)
    model = AutoModelForCausalLM.from_pretrained(start)
    read_weights_into(checkpoint, model)
    assert_serves(model, start, checkpoint, f"model.path={start}")


@pytest.mark.gpu
def test_on_a_gpu(model_folder, monkeypatch):
    import emulated_gpu

    monkeypatch.setenv("PYTHONPATH", str(STORED.parent), prepend=os.pathsep)
    module = "emulated_gpu" if emulated_gpu.active else "rollgrove"
    with served(model_folder, "model.device=cuda", "model.precision=fp32", module=module) as server:
        chunks = server.chat(temperature=0, max_tokens=12, stream=True)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == greedy(model_folder)


@pytest.mark.parametrize(
    ("overrides", "options", "message"),
    [
        (["train.lr=1"], {}, "train.lr has no effect on rollgrove serve"),
        (["model.export_dtype=bf16"], {}, "has no effect"),
        (["rollout.temperature=0"], {}, "Set temperature in the request"),
        (["data.chat_template_kwargs.typo=1"], {}, "never reads"),
        ([], {"task": "sums"}, "no such task"),
        ([], {"max_context_tokens": 10**6}, "positions"),
        ([], {"max_context_tokens": 0}, "too few"),
        ([], {"port": 70_000}, "--port is 70000"),
    ],
)
def test_bad_settings_are_refused_before_weights_load(overrides, options, message, model_folder, monkeypatch):
    monkeypatch.delattr(serving, "load_sampler")
    with pytest.raises(InputError, match=message):
        rollgrove.serve(model_folder, overrides, **{"port": 0} | options)


def test_a_port_in_use_and_an_open_address_are_refused_first(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(InputError, match="is in use"):
        rollgrove.serve({}, port=taken.getsockname()[1])
    monkeypatch.delattr(serving, "listen")  # Even if the check were broken, nothing would be bound.
    with pytest.raises(InputError, match="needs an API key"):
        rollgrove.serve({}, host="0.0.0.0")


def test_the_chat_settings_of_tasks():
    tasks = [
        {"name": "a", "data": {"train": "gone.jsonl", "system_prompt": "A"}, "rollout": {"stop": ["."]}},
        {"name": "b", "data": {"train": "<python>"}, "rollout": {"stop": ["."]}, "episode": {"agent": "gone.py:run"}},
    ]
    source = {"model": {"path": "m"}, "data": {"system_prompt": "top"}, "rollout": {"top_p": 0.5}, "tasks": tasks}
    config, _, (notice,) = load_for_serving(source, (), None)
    assert (config.data.system_prompt, list(config.rollout.stop), config.rollout.top_p) == ("top", ["."], 0.5)
    assert "the tasks differ in data.system_prompt" in notice
    assert load_for_serving(source, (), "a")[0].data.system_prompt == "A"
    assert load_for_serving(source, ["data.system_prompt=null"], "a")[0].data.system_prompt is None


def test_the_default_context_fits_the_memory(tmp_path, monkeypatch):
    model = {"path": str(save_tiny(tmp_path, max_position_embeddings=10**5)), "device": "cpu"}
    config, _, _ = load_for_serving({"model": model}, (), None)
    roomy = preflight.set_up_serving(config, None, None)
    assert roomy.served.max_context_tokens == 32_768

    needed = roomy.memory.peak(replace(roomy.budgets, cache_tokens=32_768, micro_batch_tokens=32_768))
    monkeypatch.setattr(preflight, "find_hardware", lambda _: replace(roomy.inputs.hardware, free_bytes=needed - 1))
    tight = preflight.set_up_serving(config, None, None)
    assert 512 <= tight.served.max_context_tokens < 32_768
    assert tight.memory.peak(tight.budgets) < needed
    with pytest.raises(InputError, match="Lower --max-context-tokens"):
        preflight.set_up_serving(config, None, 32_768)


def test_a_model_that_reads_images_answers_as_transformers_does(tmp_path):
    processor = vlm_source(save_tiny_vlm(tmp_path)).image_processor
    replies = []
    with served(tmp_path, "model.device=cpu") as server:
        for seed in (0, 1):
            image = {"type": "image_url", "image_url": {"url": to_data_uri(noise_png(seed))}}
            messages = [{"role": "user", "content": [image, {"type": "text", "text": "Hi"}]}]
            replies += texts(server.chat(messages, temperature=0, max_tokens=6))

            inputs = processor("<user><image>Hi<eos><assistant>", [noise_image(seed).open()])
            tokens = tiny_vlm().generate(**inputs, max_new_tokens=6, do_sample=False)[0, inputs["input_ids"].shape[1] :]
            assert replies[-1] == AutoTokenizer.from_pretrained(tmp_path).decode(tokens, skip_special_tokens=True)
    assert replies[0] != replies[1]
