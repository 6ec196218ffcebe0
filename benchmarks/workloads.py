"""The benchmark's prompts and reward. Prompts differ from each other right after the chat template's opening."""

import hashlib
import io
import random
from collections.abc import Callable
from dataclasses import dataclass

from PIL import Image

from rollgrove.data.builtin import built_in_rows
from rollgrove.rewards import last_number

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
# One tile of 512 pixels for each image, and not 17.
PROCESSOR_KWARGS = {"do_image_splitting": False}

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


def short_question(number: int, rng: random.Random) -> str:
    return f"{11 + number} plus {rng.randint(2, 9)} is what?"


def word_problem(number: int, rng: random.Random) -> str:
    name = _NAMES[number % len(_NAMES)]
    goods = rng.choice(_GOODS)
    boxes, per_box, sold, price = (rng.randint(11, 39) for _ in range(4))
    return (
        f"{name} buys {boxes} boxes of {per_box} {goods} each, gives {sold} {goods} away, and sells the rest for "
        f"{price} cents apiece. How much money does that bring in? Explain every step in detail."
    )


def _ledger(number: int, rng: random.Random) -> str:
    entries = [
        f"On day {day}, {rng.choice(_NAMES)} sold {rng.randint(2, 99)} {rng.choice(_GOODS)} to {rng.choice(_NAMES)}."
        for day in range(1, 37)
    ]
    return f"{_NAMES[number % len(_NAMES)]} keeps this ledger. {' '.join(entries)} Describe what happened in it."


def _describe_picture(number: int, rng: random.Random) -> str:
    return f"{_NAMES[number % len(_NAMES)]} drew this picture. Describe it in detail."


def text_hash(completion: str, answer: str = "", finish_reason: str = "") -> float:
    """Return a hash of the text in [0, 1). Different completions get different rewards, so no group is skipped."""
    return int.from_bytes(hashlib.sha256(completion.encode()).digest()[:4]) / 2**32


def arithmetic_reward(completion: str, answer: str, finish_reason: str) -> float:
    """Return the reward of the `arithmetic` recipe."""
    return last_number(completion, answer, finish_reason, require_stop=True)


def _generated_questions(write: Callable[[int, random.Random], str]) -> Callable[[int], list[tuple[str, str]]]:
    """Return a function that writes `count` questions with `write`. They have no real answer."""

    def questions(count: int) -> list[tuple[str, str]]:
        rng = random.Random(0)
        return [(write(number, rng), "none") for number in range(count)]

    return questions


def _sums_and_products(count: int) -> list[tuple[str, str]]:
    rows = random.Random(0).sample(list(built_in_rows("builtin:arithmetic/train")), count)
    return [(row["prompt"], str(row["answer"])) for row in rows]


@dataclass(frozen=True)
class Workload:
    """The size of a step, with its questions and reward."""

    prompts: int
    samples: int
    new_tokens: int
    questions: Callable[[int], list[tuple[str, str]]]
    """A function that returns the given number of (question, answer) pairs."""
    reward: Callable[[str, str, str], float] = text_hash
    lr: float = 1e-6
    steps: int | None = None
    """A fixed number of steps, for a workload in which the model learns. Its steps differ, so their sum is reported."""
    has_images: bool = False
    """Whether each prompt has an image of its own, which is seen only once. The vision tower is frozen."""

    @property
    def skips_nothing(self) -> bool:
        return self.reward is text_hash

    def rows(self, steps: int) -> list[dict]:
        pairs = self.questions(steps * self.prompts)
        rows = [{"prompt": [{"role": "user", "content": text}], "answer": answer} for text, answer in pairs]
        if self.has_images:
            for row, shapes in zip(rows, built_in_rows("builtin:shapes/train"), strict=False):
                row["image"] = Image.open(io.BytesIO(shapes["image"]))
        return rows


WORKLOADS = {
    "short": Workload(prompts=4, samples=16, new_tokens=32, questions=_generated_questions(short_question)),
    "reasoning": Workload(prompts=2, samples=16, new_tokens=192, questions=_generated_questions(word_problem)),
    "long-prompt": Workload(prompts=2, samples=8, new_tokens=32, questions=_generated_questions(_ledger)),
    "arithmetic": Workload(
        prompts=8, samples=8, new_tokens=16, questions=_sums_and_products, reward=arithmetic_reward, lr=2e-5, steps=8
    ),
    "images": Workload(
        prompts=2, samples=8, new_tokens=16, questions=_generated_questions(_describe_picture), has_images=True
    ),
}


def word_tokenizer(words: list[str]):
    """Return a tokenizer with one token for each of `words`. The first is the EOS token, and the second the unknown."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, words[1]))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=words[0], pad_token=words[0])


def save_random_model(folder: str, vocab_size: int, **shape: int) -> str:
    """Save a random Llama model and a word-level tokenizer in `folder`, and return `folder`.

    The model hardly ever draws its EOS token, so nearly all completions reach the length limit.
    """
    import torch
    from tokenizers import pre_tokenizers
    from transformers import AutoModelForCausalLM, LlamaConfig

    splitter = pre_tokenizers.Whitespace()
    texts = [text for workload in WORKLOADS.values() for text, _ in workload.questions(64)]
    prompt_words = [word for text in texts for word, _ in splitter.pre_tokenize_str(text)]
    words = list(dict.fromkeys(["<end>", "<unknown>", *prompt_words]))
    words += (f"w{number}" for number in range(len(words), vocab_size))
    tokenizer = word_tokenizer(words)
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    tokenizer.save_pretrained(folder)

    torch.manual_seed(0)
    special_tokens = {"bos_token_id": None, "eos_token_id": 0}
    config = LlamaConfig(
        vocab_size=vocab_size, max_position_embeddings=8192, tie_word_embeddings=True, **special_tokens, **shape
    )
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return folder
