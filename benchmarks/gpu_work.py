"""The work that both trainers are given: a random model, random prompts, and the length of every completion."""

import random
from dataclasses import dataclass

from gpu_models import END_OF_TEXT, MODELS, model_config

# Tokens 0 and 1 are the end of text and the unknown word.
FIRST_WORD = 2
WARM_UP_STEPS = 2


@dataclass(frozen=True)
class Work:
    """The model and the sizes of a benchmark run.

    Steps are counted from 1. The warm-up steps come first, and every later step has the same lengths.
    """

    model: str
    prompts: int
    samples: int
    prompt_tokens: int
    shortest: int
    longest: int
    """Completion lengths are uniform from `shortest` to `longest`, and include the end-of-text token."""
    timed_steps: int = 1
    warm_up_divisor: int = 16
    """A warm-up step has as many samples as a timed step, but they are this many times shorter."""

    @property
    def steps(self) -> int:
        return WARM_UP_STEPS + self.timed_steps

    def lengths(self, step: int) -> list[list[int]]:
        """Return the completion lengths of a step, as [prompts][samples]."""
        rng = random.Random(0)
        divisor = self.warm_up_divisor if step <= WARM_UP_STEPS else 1
        return [
            [max(2, rng.randint(self.shortest, self.longest) // divisor) for _ in range(self.samples)]
            for _ in range(self.prompts)
        ]

    def tokens(self, step: int) -> int:
        return sum(map(sum, self.lengths(step)))

    def lengths_by_first_token(self, steps: int) -> dict[int, list[int]]:
        """Return each prompt's completion lengths by its first token, which is unique and visible inside a sampler."""
        groups = [group for step in range(1, steps + 1) for group in self.lengths(step)]
        return dict(enumerate(groups, FIRST_WORD))

    def rows(self, steps: int) -> list[dict[str, str]]:
        rng = random.Random(1)
        rows = []
        for first in self.lengths_by_first_token(steps):
            tokens = [first, *self.random_tokens(self.prompt_tokens - 1, rng)]
            rows.append({"prompt": " ".join(f"w{token}" for token in tokens)})
        return rows

    def random_tokens(self, count: int, rng: random.Random) -> list[int]:
        return rng.choices(range(FIRST_WORD, MODELS[self.model]["vocab_size"]), k=count)

    def check_tokens(self, step: int, generated: int) -> None:
        if generated != self.tokens(step):
            raise RuntimeError(f"step {step} generated {generated} tokens, but {self.tokens(step)} were drawn for it")

    def build_model(self, device: str, dtype):
        """Return the model and its tokenizer. The weights are drawn on `device`, since a CPU is slow at that."""
        import torch
        from transformers import AutoModelForCausalLM
        from workloads import word_tokenizer

        config = model_config(self.model)
        torch.manual_seed(0)
        with torch.device(device):
            model = AutoModelForCausalLM.from_config(config, dtype=dtype)
        words = ["<end>", "<unknown>", *(f"w{token}" for token in range(FIRST_WORD, config.vocab_size))]
        return model, word_tokenizer(words)


def forced_token(token: int, position: int, length: int) -> int:
    """Return the token to put at `position` (from 1) of a completion that must have exactly `length` tokens."""
    if position == length:
        return END_OF_TEXT
    return FIRST_WORD if token == END_OF_TEXT else token
