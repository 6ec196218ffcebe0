"""The benchmark's prompts and reward. Prompts differ from each other right after the chat template's opening."""

import hashlib
import random
from collections.abc import Callable
from dataclasses import dataclass

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LR = 1e-6

_NAMES = [
    "Ada",
    "Bruno",
    "Chen",
    "Dara",
    "Emil",
    "Farah",
    "Goran",
    "Hana",
    "Ivo",
    "Jun",
    "Kofi",
    "Lena",
    "Mira",
    "Nils",
]
_GOODS = ["apples", "bricks", "candles", "drums", "eggs", "flags", "gloves", "hats", "jars", "kites", "lamps", "maps"]


def _question(number: int, rng: random.Random) -> str:
    return f"{11 + number} plus {rng.randint(2, 9)} is what?"


def _word_problem(number: int, rng: random.Random) -> str:
    name, goods = _NAMES[number % len(_NAMES)], rng.choice(_GOODS)
    boxes, each, sold, price = (rng.randint(11, 39) for _ in range(4))
    return (
        f"{name} buys {boxes} boxes of {each} {goods} each, gives {sold} {goods} away, and sells the rest for {price} "
        "cents apiece. How much money does that bring in? Explain every step in detail."
    )


def _ledger(number: int, rng: random.Random) -> str:
    entries = [
        f"On day {day}, {rng.choice(_NAMES)} sold {rng.randint(2, 99)} {rng.choice(_GOODS)} to {rng.choice(_NAMES)}."
        for day in range(1, 37)
    ]
    return f"{_NAMES[number % len(_NAMES)]} keeps this ledger. {' '.join(entries)} Describe what happened in it."


@dataclass(frozen=True)
class Workload:
    prompts: int
    samples: int
    new_tokens: int
    write_prompt: Callable[[int, random.Random], str]

    def rows(self, steps: int) -> list[dict]:
        rng = random.Random(0)
        texts = [self.write_prompt(number, rng) for number in range(steps * self.prompts)]
        return [{"prompt": [{"role": "user", "content": text}]} for text in texts]


WORKLOADS = {
    "short": Workload(4, 16, 32, _question),
    "reasoning": Workload(2, 16, 192, _word_problem),
    "long-prompt": Workload(2, 8, 32, _ledger),
}


def text_hash(completion: str) -> float:
    """Different replies get different rewards, so no group can be skipped."""
    return int.from_bytes(hashlib.sha256(completion.encode()).digest()[:4]) / 2**32
