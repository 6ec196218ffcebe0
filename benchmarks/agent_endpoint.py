"""Measure what the agent endpoint costs, and count the forward passes of a long episode. Use an idle machine.

The endpoint's CPU time is that of this whole process. The clients run in another process, and the model's replies are
written in advance. The tokenizer and the chat template are the real ones.
"""

import asyncio
import contextlib
import io
import json
import multiprocessing
import random
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import aiohttp
import httpx
from workloads import MODEL, word_problem

EPISODES = 512
TURNS = 20
TURN_TOKENS = 64
MIN_TOKENS_PER_CPU_SECOND = 20_000
SEARCH = {
    "type": "function",
    "function": {
        "name": "search",
        "description": "Search the notes.",
        "parameters": {"type": "object", "properties": {"query": {"type": "string"}}},
    },
}


async def _play_all(base_url: str, keys: list[str]) -> int:
    """Play an episode for each key, all at once. Return the number of completion tokens that the clients were told."""

    async def play(session: aiohttp.ClientSession, number: int, key: str) -> int:
        rng = random.Random(number)
        messages = [{"role": "user", "content": word_problem(number, rng)}]
        num_tokens = 0
        for turn in range(TURNS):
            body = {"model": "policy", "messages": messages, "tools": [SEARCH]}
            headers = {"Authorization": f"Bearer {key}"}
            async with session.post(f"{base_url}/chat/completions", json=body, headers=headers) as response:
                completion = await response.json()
            message = completion["choices"][0]["message"]
            call_id = message["tool_calls"][0]["id"]
            messages += [message, {"role": "tool", "tool_call_id": call_id, "content": word_problem(turn, rng)}]
            num_tokens += completion["usage"]["completion_tokens"]
        return num_tokens

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), raise_for_status=True) as session:
        return sum(await asyncio.gather(*(play(session, number, key) for number, key in enumerate(keys))))


def run_clients(base_url: str, keys: list[str]) -> int:
    return asyncio.run(_play_all(base_url, keys))


def _turn_tokens(tokenizer) -> list[int]:
    """Return a turn of TURN_TOKENS tokens: some words, a tool call, and the end of the turn."""
    call = tokenizer.encode('\n<tool_call>{"name": "search", "arguments": {"query": "red apples"}}</tool_call>')
    words = tokenizer.encode(" ".join(word_problem(number, random.Random(0)) for number in range(3)))
    return [*words[: TURN_TOKENS - len(call) - 1], *call, tokenizer.eos_token_id]


def endpoint_speed() -> float:
    """Return the completion tokens per CPU second, from the start of the episodes to their finished trajectories."""
    from rollgrove import load_config
    from rollgrove.episodes.setup import run_episodes
    from rollgrove.preflight.inputs import load_inputs
    from rollgrove.preflight.user_objects import collect_user_objects
    from rollgrove.types import GenerationRequest, SamplingParams, Trajectory

    clients = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    keys = []
    told_tokens = []
    clients_are_done = asyncio.Event()

    async def agent(base_url: str, api_key: str) -> float:
        keys.append(api_key)
        if len(keys) == EPISODES:
            try:
                told_tokens.append(await asyncio.wrap_future(clients.submit(run_clients, base_url, keys)))
            finally:
                clients_are_done.set()
        await clients_are_done.wait()
        return 0.0

    objects = collect_user_objects(MODEL, None, {"data.train": [{"prompt": "unused"}]}, None, agent=agent)
    config = load_config({"episode": {"max_turns": TURNS, "concurrency": EPISODES}}, objects.overrides)
    inputs = load_inputs(config, objects, training=True)
    setup = inputs.episodes_by_task[None]
    tokenizer = inputs.model_source.tokenizer
    tokens = _turn_tokens(tokenizer)
    text = tokenizer.decode(tokens[:-1])

    async def generate(request: GenerationRequest) -> list[Trajectory]:
        size = len(tokens)
        return [Trajectory(list(tokens), [-1.0] * size, [True] * size, [0] * size, text, "stop")]

    async def measure() -> tuple[list[Trajectory], float]:
        request = GenerationRequest([], EPISODES, SamplingParams(TURNS * TURN_TOKENS + 1), (0,))
        async with setup.open(print):
            start = time.process_time()
            episodes = await run_episodes(generate, setup, inputs.train_dataset[0], request)
            return episodes, time.process_time() - start

    with clients:
        episodes, cpu_seconds = asyncio.run(measure())
    num_tokens = sum(episode.num_sampled_tokens for episode in episodes)
    if told_tokens != [num_tokens] or any(episode.episode.forks or episode.episode.error for episode in episodes):
        sys.exit(f"the episodes have not run as planned: {episodes[-1].episode.error}")
    print(f"{EPISODES} open episodes of {TURNS} turns: {num_tokens:,} tokens in {cpu_seconds:.1f} CPU seconds")
    return num_tokens / cpu_seconds


def forward_passes() -> tuple[float, float]:
    """Train one step on episodes of 20 turns. Return the forward passes per token, in sampling and in learning.

    A token that the episodes share, as in their prompt, is counted once.
    """
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    import rollgrove

    def agent(prompt: str, base_url: str, api_key: str) -> float:
        messages = [{"role": "user", "content": prompt}]
        with httpx.Client(base_url=base_url, headers={"Authorization": f"Bearer {api_key}"}, timeout=None) as client:
            for turn in range(TURNS):
                response = client.post("chat/completions", json={"messages": messages, "max_tokens": 16})
                messages.append(response.raise_for_status().json()["choices"][0]["message"])
                messages.append({"role": "user", "content": f"And what is {turn} + {turn}?"})
        return sum(len(message["content"]) for message in messages)

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    has_started = threading.Event()  # Loading the model tests it on a few tokens.
    counts = {"sampling": 0, "learning": 0}

    def count(module: torch.nn.Module, inputs: tuple[torch.Tensor, ...], output: torch.Tensor) -> None:
        if has_started.is_set():
            counts["sampling" if torch.is_inference_mode_enabled() else "learning"] += inputs[0].numel()

    model.get_input_embeddings().register_forward_hook(count)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        config = {
            "output": folder,
            "episode": {"max_turns": TURNS, "max_context_tokens": 1024},
            "rollout": {"samples_per_prompt": 2},
        }
        rollgrove.train(
            config,
            model=model,
            tokenizer=AutoTokenizer.from_pretrained(MODEL),
            data=[{"prompt": "What is 1 + 2?"}],
            agent=lambda prompt, base_url, api_key: has_started.set() or agent(prompt, base_url, api_key),
        )
        (path,) = Path(folder, "rollouts").iterdir()
        lines = [json.loads(line) for line in path.read_text().splitlines()]

    # The last token of a sequence predicts nothing, and needs no pass.
    sequences = [(line["prompt_tokens"] + line["tokens"])[:-1] for line in lines]
    num_distinct = len({tuple(tokens[:end]) for tokens in sequences for end in range(1, len(tokens) + 1)})
    print(f"{len(lines)} episodes of {TURNS} turns: {num_distinct:,} distinct tokens, and forward passes of {counts}")
    return counts["sampling"] / num_distinct, counts["learning"] / num_distinct


def main() -> None:
    speed = endpoint_speed()
    print(f"The endpoint passes {speed:,.0f} tokens per CPU second.")
    sampling, learning = forward_passes()
    print(f"Forward passes per token: {sampling:.3f} in sampling, {learning:.3f} in learning.")
    if speed < MIN_TOKENS_PER_CPU_SECOND:
        sys.exit(f"the endpoint is under {MIN_TOKENS_PER_CPU_SECOND:,} tokens per CPU second")
    if not all(0.99 < passes < 1.05 for passes in (sampling, learning)):
        sys.exit("a token does not get exactly one forward pass")


if __name__ == "__main__":
    main()
