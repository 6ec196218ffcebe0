"""The agent of the `calculator-agent` recipe. It sends plain HTTP requests, so it needs no client library."""

import json

import httpx

from rollgrove.data.builtin.large_sums import CALCULATOR_SCHEMA
from rollgrove.episodes.builtin import calculator
from rollgrove.types import Message

# No timeout: a reply waits for its place in the sampler's batch. No proxy: the endpoint is on loopback.
_CLIENT = httpx.AsyncClient(timeout=None, limits=httpx.Limits(max_connections=None), trust_env=False)


async def solve(prompt: str, base_url: str, api_key: str, model: str, has_calculator: bool = True) -> str:
    """Ask the model, and work out its calls of the calculator until it answers."""
    messages: list[Message] = [{"role": "user", "content": prompt}]
    while True:
        body = {"model": model, "messages": messages, "tools": [CALCULATOR_SCHEMA] if has_calculator else []}
        response = await _CLIENT.post(
            f"{base_url}/chat/completions", json=body, headers={"Authorization": f"Bearer {api_key}"}
        )
        reply = response.raise_for_status().json()["choices"][0]["message"]
        if "tool_calls" not in reply:
            return str(reply["content"])
        messages.append(reply)
        for call in reply["tool_calls"]:
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": _result_of(call["function"])})


def _result_of(function: dict[str, str]) -> str:
    try:
        if function["name"] != "calculator":
            raise ValueError("the only tool is calculator")
        return calculator(**json.loads(function["arguments"]))
    except Exception as error:  # The model has written the call, so it gets the error.
        return f"Error: {error}"
