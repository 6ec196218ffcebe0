"""The requests of agents on their way to a worker: the pool's routing, and the limits of vLLM's requests."""

import asyncio
import math
from types import SimpleNamespace

from support.fake_vllm import FakeVllm
from support.models import TOKENS, tiny_tokenizer

from rollgrove.model.detokenizer import Detokenizer
from rollgrove.rollout import pool
from rollgrove.rollout.vllm.client import VllmServer
from rollgrove.types import GenerationRequest, SamplingParams


def test_forks_stay_on_their_episodes_worker_and_old_episodes_are_forgotten(monkeypatch):
    monkeypatch.setattr(pool, "_MAX_ROUTED_EPISODES", 2)
    sampler = pool.SamplerPool(SimpleNamespace(size=2), 0, print)
    sampler._workers = {0: None, 1: None}

    def worker_of(episode, number, busy):
        sampler._running_samples.clear()
        sampler._running_samples[busy] = 1
        request = GenerationRequest([4], 1, SamplingParams(1), (episode, number), previous_turn_tokens=0)
        return sampler._choose_worker(request)

    assert [worker_of(7, 2**62, busy=0), worker_of(8, 5, busy=0), worker_of(7, 3, busy=1)] == [1, 1, 1]
    assert [worker_of(9, 0, busy=1), worker_of(7, 4, busy=1), worker_of(8, 6, busy=1)] == [0, 1, 0]


def test_vllm_gets_four_stop_strings_and_the_others_still_cut_at_the_exact_token(model_folder):
    tokens = [TOKENS.index(text) for text in ("1", "2", "ab", "3")]
    logprobs = {"token_logprobs": [-1.0, None, -2.0, -3.0]}
    choice = {"index": 0, "token_ids": tokens, "logprobs": logprobs, "finish_reason": "length"}

    async def generate(url):
        client = VllmServer(
            url, Detokenizer(tiny_tokenizer(), frozenset(), "END"), 60, None, on_gpu=False, sleep_mode=False
        )
        client.accept_requests(0)
        try:
            return await client.generate(GenerationRequest([4], 1, SamplingParams(4, stop=(*"vwxyz", "2a")), (0,)))
        finally:
            await client.close()

    with FakeVllm(model_folder) as server:
        server.fault = lambda route, body: (200, {"choices": [choice]})
        (completion,) = asyncio.run(generate(server.url))
    assert server.generation_requests()[0]["stop"] == ["v", "w", "x", "END"]
    assert (completion.tokens, completion.text, completion.finish_reason) == (tokens[:3], "12a", "stop")
    assert [math.isnan(logprob) for logprob in completion.logprobs] == [False, True, False]
