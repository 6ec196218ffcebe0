"""Running episodes whose assistant turns are written in advance."""

import asyncio

import rollgrove
from rollgrove.data.rendering import PromptRenderer
from rollgrove.episodes.chat_format import ChatFormat
from rollgrove.episodes.loading import load_environment
from rollgrove.episodes.setup import EpisodeSetup, run_episodes
from rollgrove.episodes.tools import Tool
from rollgrove.types import GenerationRequest, Prompt, SamplingParams, Trajectory
from support.chat_formats import source_of
from support.components import config_with
from support.episodes import letters


def episode_setup(tokenizer, tools=(), environment=None, settings=()):
    named = {"episode.environment": "test:World"} if environment else {"episode.tools": "calculator"}
    config = rollgrove.load_config(config_with(named), settings)
    tools = [tool if isinstance(tool, Tool) else Tool(tool) for tool in tools]
    renderer = PromptRenderer(tokenizer, config.data, [tool.schema for tool in tools])
    chat = ChatFormat(source_of(tokenizer), renderer)
    chat.check(tools)
    messages = [{"role": "user", "content": "go"}]
    prompt = Prompt(0, renderer.tokens([renderer.text(messages)])[0], "go", "7", {"total": 7, "more": [2]}, messages)
    return EpisodeSetup(config.episode, chat, tools, load_environment(config, {"test:World": environment})), prompt


def run_scripted(
    script, tools=(), environment=None, settings=(), tokenizer=None, samples=1, budget=2000, thinking=None
):
    """Run episodes with a fake model, whose assistant turns are `script`, one token for each character."""
    tokenizer = tokenizer or letters()
    episodes, prompt = episode_setup(tokenizer, tools, environment, settings)

    async def generate(request):
        text = script[request.seed_key[-1]].replace("SAMPLE", str(request.seed_key[-2]))
        tokens = [token for letter in text for token in tokenizer.encode(letter, add_special_tokens=False)]
        size = len(tokens := [*tokens, tokenizer.eos_token_id])
        parts = thinking.split(text) if thinking else None
        return [Trajectory(tokens, [-1.0] * size, [True] * size, [0] * size, text, "stop", parts=parts)]

    async def run():
        async with episodes.open(warn=print):
            request = GenerationRequest(prompt.tokens, samples, SamplingParams(budget), (0,))
            return await run_episodes(generate, episodes, prompt, request)

    return asyncio.run(run())
