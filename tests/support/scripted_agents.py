"""Running a real agent over the real endpoint, against a model whose replies are written in advance."""

import asyncio
import itertools
import ssl
from dataclasses import dataclass, replace

import httpx
import openai
from transformers import PreTrainedConfig

import rollgrove
from rollgrove.data.rendering import PromptRenderer
from rollgrove.episodes.agents.loading import load_agent
from rollgrove.episodes.setup import run_episodes
from rollgrove.preflight.agent_setup import set_up_agent
from rollgrove.rewards.functions import load_rewards
from rollgrove.types import GenerationRequest, Prompt, SamplingParams, Trajectory
from support.chat_formats import source_of
from support.components import config_with
from support.episodes import TEMPLATE, letters

ADD = {
    "type": "function",
    "function": {
        "name": "add",
        "description": "Add.",
        "parameters": {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}},
    },
}
# Loading the certificates for each client would take most of the tests' time.
_NO_CERTIFICATES = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def client_for(base_url, api_key, **options):
    http_client = openai.DefaultHttpxClient(verify=_NO_CERTIFICATES)
    return openai.OpenAI(base_url=base_url, api_key=api_key, http_client=http_client, **options)


def http_for(base_url, api_key):
    return httpx.Client(base_url=base_url, headers={"Authorization": f"Bearer {api_key}"}, verify=_NO_CERTIFICATES)


def forking(prompt, base_url, api_key):
    """An agent for whole runs. Its three branches are two ways on from its first reply, and a summary."""
    with client_for(base_url, api_key) as client:

        def ask(*messages):
            return client.chat.completions.create(model="x", messages=messages, max_tokens=3).choices[0].message.content

        history = user(prompt), assistant(ask(user(prompt)))
        return ask(user(ask(*history, user("1")) + ask(*history, user("22"))))


FORKING = "episode={agent: 'support.scripted_agents:forking', max_context_tokens: 40}", "rollout.max_new_tokens=12"


class Clock:
    """The time of the run's event loop. Tests of timeouts move it on, so they neither wait nor depend on the load."""

    def __init__(self):
        self._skipped = 0

    def new_loop(self):
        self._loop = asyncio.new_event_loop()
        real_time = self._loop.time
        self._loop.time = lambda: real_time() + self._skipped
        return self._loop

    async def advance(self, seconds):
        self._skipped += seconds
        for _ in range(10):  # the loop handles what has become due, and what has arrived on its sockets
            await asyncio.sleep(0)

    def sleep(self, seconds):
        """`advance`, for an agent's thread."""
        asyncio.run_coroutine_threadsafe(self.advance(seconds), self._loop).result()


@dataclass
class Played:
    episodes: list
    requests: list
    warnings: list
    tokenizer: object

    @property
    def episode(self):
        (trajectory,) = self.episodes
        return trajectory

    @property
    def succeeded(self):
        """The only episode. An assertion that has failed inside the agent fails here."""
        assert self.episode.episode.error is None, self.episode.episode.error
        return self.episode

    def text(self, branch):
        return self.tokenizer.decode([*branch.episode.prompt, *branch.tokens])

    def trained_text(self, branch):
        return self.tokenizer.decode(list(itertools.compress(branch.tokens, branch.loss_mask)))


def play(
    agent,
    script=("ab",),
    settings=(),
    *,
    samples=1,
    budget=2000,
    before_reply=None,
    rewards=("regex",),
    template=TEMPLATE,
    clock=None,
):
    """Run episodes. The replies are `script`, over and over, with one token for each character: "ab" is two."""
    tokenizer = letters(template)
    entries = [{"function": name, "kwargs": {"pattern": "a"} if name == "regex" else {}} for name in rewards]
    config = rollgrove.load_config(config_with({"episode.agent": "test:agent", "reward.functions": entries}), settings)
    loaded = load_agent(config, {"test:agent": agent})
    source = replace(source_of(tokenizer), config=PreTrainedConfig())
    renderer = PromptRenderer(tokenizer, config.data)
    setup = set_up_agent(loaded, config, load_rewards(config, {}, []), source, renderer, print)
    prompt = Prompt(0, [1, 2], "go", "7", {"total": 7}, [user("go")])
    played = Played([], [], [], tokenizer)
    replies = itertools.cycle(script)

    async def generate(request):
        played.requests.append(request)
        text = next(replies)
        if before_reply:
            await before_reply(request)
        ends = [text.index(stop) + len(stop) for stop in request.sampling.stop if stop in text]
        text = text[: min(ends, default=None)]
        tokens = [tokenizer.convert_tokens_to_ids(letter) for letter in text] + [tokenizer.eos_token_id] * (not ends)
        size = min(len(tokens), request.sampling.max_new_tokens)
        reason = "stop" if size == len(tokens) else "length"
        return [Trajectory(tokens[:size], [-1.0] * size, [True] * size, [0] * size, text[:size], reason)]

    async def run():
        async with setup.open(played.warnings.append):
            request = GenerationRequest(prompt.tokens, samples, SamplingParams(budget), (0,))
            return await run_episodes(generate, setup, prompt, request)

    with asyncio.Runner(loop_factory=(clock or Clock()).new_loop) as runner:
        played.episodes = runner.run(run())
    return played


def chatting(conversation, **client_options):
    """Return an agent that passes `conversation` a function which sends messages and returns the completion."""

    def agent(base_url, api_key):
        with client_for(base_url, api_key, **client_options) as client:
            return conversation(
                lambda *messages, **options: client.chat.completions.create(model="x", messages=messages, **options)
            )

    return agent
