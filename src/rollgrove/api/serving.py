"""`rollgrove.serve`: offer a run, a checkpoint or a model through an OpenAI-compatible endpoint, on one device."""

import asyncio
import os
import socket

from rollgrove import recipes
from rollgrove.api.local_model import device_context, load_sampler
from rollgrove.config import FROM_PYTHON, Config, ConfigSource, Overrides
from rollgrove.config.load import load_for_serving
from rollgrove.episodes.agents.runner import MODEL_NAME
from rollgrove.episodes.endpoint.access import LOOPBACK, base_url, find_api_key, is_same_key, listen
from rollgrove.episodes.endpoint.server import Session, invalid_key, open_endpoint
from rollgrove.episodes.endpoint.serving import ServingSession
from rollgrove.errors import InputError
from rollgrove.monitor.console import Console
from rollgrove.preflight.serving import ServingSetup, set_up_serving
from rollgrove.runs.evaluations import TrainedWeights, find_trained_weights, select_weights, without_untrained_adapter
from rollgrove.utils.runtime import Runtime
from rollgrove.utils.text import print_text


def serve(
    source: ConfigSource,
    overrides: Overrides = (),
    *,
    host: str = LOOPBACK,
    port: int = 8000,
    api_key: str | None = None,
    max_context_tokens: int | None = None,
    task: str | None = None,
) -> None:
    """Answer chat completion requests until Ctrl-C or SIGTERM, which raise `Interrupted`.

    Args:
        source: A run (`RUN`, `RUN:STEP` or `RUN:best`), the folder of a checkpoint or a model, a hub name, or a config.
        overrides: Settings of the model and of its chat format. docs/serve.md lists them.
        host: The address to listen on. Any but loopback needs an API key.
        port: The port, or 0 for any free one. The base URL is printed when the server is ready.
        api_key: The key that clients must send. Default: the environment variable `ROLLGROVE_API_KEY`, or none.
        max_context_tokens: The limit for a prompt and its reply together. Default: what the model and memory allow.
        task: The task whose system prompt, template settings and stop strings apply, if the run has `tasks`.
    """
    api_key = find_api_key(api_key, host)
    with listen(host, port) as listener:
        trained, config, notices = _resolve_source(source, overrides, task)
        setup = set_up_serving(config, trained.run.path if trained else None, max_context_tokens)
        print_text(_describe(setup, trained, notices, has_key=api_key is not None))

        runtime = Runtime()
        with device_context(setup.inputs.hardware.device, setup.budgets), Console(total_steps=0) as console:
            runtime.run(_load_and_serve(setup, trained, listener, api_key, runtime, console))


def _resolve_source(
    source: ConfigSource, overrides: Overrides, task: str | None
) -> tuple[TrainedWeights | None, Config, list[str]]:
    """Return a run's weights if `source` names any, the config with which to load the model, and notices."""
    trained = find_trained_weights(source)
    if trained:
        source = trained.run.path
    elif isinstance(source, str | os.PathLike) and not _names_config(os.fspath(source)):
        source = {"model": {"path": source}}
    config, changed_keys, notices = load_for_serving(source, overrides, task)
    if trained and _lacks_base_model(trained):
        if config.model.path == FROM_PYTHON:
            raise InputError(
                f"the model of {trained.run.path} was a Python object, and a checkpoint has only its weights. Add "
                "model.path=FOLDER, with the model and the tokenizer that the run began with."
            )
        changed_keys.remove("model.path")  # It is the base of the checkpoint, and not another model.
    if trained and "model.path" in changed_keys:
        notices.append("model.path is given, so this is that model with the run's settings, without its weights.")
    trained, config, weight_notices = select_weights(trained, config, changed_keys, "serve")
    return trained, without_untrained_adapter(config, trained), notices + weight_notices


def _lacks_base_model(trained: TrainedWeights) -> bool:
    """Return whether the weights are a checkpoint, and the run knows no files of a model to load it into."""
    if trained.checkpoint is None:
        return False
    saved, _, _ = load_for_serving(trained.run.path, (), None)
    return saved.model.path == FROM_PYTHON and (saved.model.lora is not None or not trained.run.model.is_dir())


def _names_config(name: str) -> bool:
    path = os.path.expanduser(name)  # noqa: PTH111 (os.path never raises)
    is_recipe = name in recipes.names() and not os.path.isdir(path)  # noqa: PTH112
    return is_recipe or name.endswith((".yaml", ".yml")) or os.path.isfile(path)  # noqa: PTH113


def _describe(setup: ServingSetup, trained: TrainedWeights | None, notices: list[str], *, has_key: bool) -> str:
    inputs = setup.inputs
    sampling = setup.served.sampling
    weights = f"{trained.run.path}, step {trained.step}" if trained else inputs.config.model.path
    top_k = f", top_k {sampling.top_k}" if sampling.top_k else ""
    images = "accepted as data URIs in image_url parts" if setup.served.image_input else None
    lines = [
        ("model", f"{weights}, on {inputs.hardware.device}"),
        ("context", f"{setup.served.max_context_tokens:,} tokens"),
        ("images", images),
        ("defaults", f"temperature {sampling.temperature:g}, top_p {sampling.top_p:g}{top_k}"),
        ("API key", "required" if has_key else "none, so only programs on this machine are answered"),
        *(("notice", notice) for notice in notices + inputs.notices),
    ]
    return "\n".join(f"{label:<10}{text}" for label, text in lines if text)


async def _load_and_serve(
    setup: ServingSetup,
    trained: TrainedWeights | None,
    listener: socket.socket,
    api_key: str | None,
    runtime: Runtime,
    console: Console,
) -> None:
    sampler, _ = await load_sampler(setup.inputs, setup.memory, setup.budgets, trained, runtime, console)
    session = ServingSession(setup.served, sampler.generate, console.warn)

    def find_session(key: str) -> Session:
        if api_key is not None and not is_same_key(key, api_key):
            raise invalid_key("The API key is missing or wrong. Send the one that the server was started with.")
        return session

    reads_images = setup.served.image_input is not None
    async with open_endpoint(
        find_session, MODEL_NAME, listener, refuses_web_pages=api_key is None, reads_images=reads_images
    ):
        console.phase("serving")
        console.note(f"Ready at {base_url(listener)} (Ctrl-C stops it)")
        await asyncio.Event().wait()
