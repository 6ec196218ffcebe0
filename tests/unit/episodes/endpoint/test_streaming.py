import asyncio
from types import SimpleNamespace

from rollgrove.episodes.endpoint.streaming import ReplyStream
from rollgrove.episodes.formats.turn_parser import ParsedTurn


def test_a_short_reply_is_sent_token_by_token_and_a_long_one_at_linear_cost():
    num_tokens = 8000
    parsed_lengths = []

    async def send_text(index, content, reasoning):
        parsed_lengths.append(len(content))

    stream = ReplyStream(SimpleNamespace(parse=lambda tokens, is_partial: ParsedTurn("a" * len(tokens))), send_text)

    async def sample():
        for length in range(1, num_tokens):
            stream.update(0, range(length))
            await asyncio.sleep(0)

    async def main():
        await stream.send_until(asyncio.create_task(sample()))

    asyncio.run(main())
    assert parsed_lengths[:256] == list(range(1, 257))
    assert parsed_lengths[-1] > 0.99 * num_tokens
    assert sum(parsed_lengths) < 257 * num_tokens
