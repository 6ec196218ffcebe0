"""Building a dataset from Python rows, with a tokenizer and no model."""

from dataclasses import dataclass
from types import SimpleNamespace

from transformers import LlamaConfig, PreTrainedTokenizerBase

from rollgrove import load_config
from rollgrove.data.dataset import PromptDataset
from rollgrove.data.prompts import AnswerUsage, PromptSetup
from rollgrove.data.readers.sources import read_python_rows
from rollgrove.preflight.data_sources import DataSource
from rollgrove.preflight.prompt_setup import set_up_prompts
from rollgrove.preflight.user_objects import UserObjects
from support.chat_models import CHATML, byte_tokenizer


@dataclass
class Built:
    dataset: PromptDataset
    notices: list[str]
    tokenizer: PreTrainedTokenizerBase
    setup: PromptSetup

    @property
    def texts(self):
        return [self.tokenizer.decode(prompt.tokens) for prompt in self.dataset]


def build(rows, template=CHATML, *, tokenizer=None, tools=(), answers=None, **data_settings):
    tokenizer = tokenizer or byte_tokenizer(template)
    data = {"train": "<python>", "max_prompt_tokens": 9999, **data_settings}
    config = load_config({"model": {"path": "a/model"}, "data": data, "reward": {"functions": "exact"}})
    model_source = SimpleNamespace(tokenizer=tokenizer, config=LlamaConfig(vocab_size=len(tokenizer)))
    notices = []
    setup = set_up_prompts(config, model_source, tools, [], UserObjects(), notices.append)
    source = DataSource("data.train", "train", read_python_rows("data.train", rows))
    return Built(source.build(setup, answers or AnswerUsage(), notices.append), notices, tokenizer, setup)


def prompt_texts(*arguments, **options):
    return build(*arguments, **options).texts
