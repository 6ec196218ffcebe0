"""Sending the text of replies while they are being sampled."""

import asyncio
from collections import Counter
from typing import Any

from rollgrove.episodes.endpoint.replies import ReplyContext
from rollgrove.episodes.endpoint.server import SendText

# Each update parses the whole reply. A reply is therefore updated only when it has grown by this fraction, which keeps
# the total cost linear in its length. Short replies are updated with every token.
_MIN_GROWTH = 1 / 256


class ReplyStream:
    """The unfinished replies to one request. A slow client gets fewer, longer pieces, and never delays the sampler."""

    def __init__(self, context: ReplyContext, send_text: SendText) -> None:
        self._context = context
        self._send_text = send_text
        self._lengths: Counter[int] = Counter()
        self._unsent: dict[int, list[int]] = {}
        self._has_unsent = asyncio.Event()

    def update(self, index: int, tokens: list[int]) -> None:
        """Take all the tokens that reply number `index` has so far."""
        if len(tokens) >= self._lengths[index] * (1 + _MIN_GROWTH):
            self._lengths[index] = len(tokens)
            self._unsent[index] = tokens
            self._has_unsent.set()

    async def send_until(self, sampling: asyncio.Future[Any]) -> None:
        """Send the updates until `sampling` is done."""
        sampling.add_done_callback(lambda _: self._has_unsent.set())
        while not sampling.done():
            await self._has_unsent.wait()
            self._has_unsent.clear()
            for index in list(self._unsent):
                parsed = self._context.parse(self._unsent.pop(index), is_partial=True)
                await self._send_text(index, parsed.content, parsed.reasoning)
