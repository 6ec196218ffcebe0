"""Building an SFT dataset from rows or files, with a tokenizer and no model."""

import itertools

from transformers import LlamaConfig

from rollgrove import load_config
from rollgrove.data.prompts import AnswerUsage
from rollgrove.model.loading.source import ModelSource
from rollgrove.preflight.data_sources import open_data_sources
from rollgrove.preflight.prompt_setup import set_up_prompts
from rollgrove.preflight.user_objects import UserObjects
from support.chat_models import CHATML, byte_tokenizer
from support.prompts import Built


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def model_source_for(tokenizer, config, positions=99_999):
    model_config = LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=positions)
    stop_ids = frozenset({tokenizer.eos_token_id} - {None})
    return ModelSource("a/model", model_config, tokenizer, stop_ids, 0, None, None, False).for_chat(config)


def build_sft(rows, template=CHATML, *, tokenizer=None, tools=(), as_eval=False, positions=99_999, **data_settings):
    """`rows` is a list of rows, or a path. With `as_eval`, they are the eval set of a run with rewards."""
    tokenizer = tokenizer or byte_tokenizer(template)
    key = "eval" if as_eval else "train"
    is_object = isinstance(rows, list)
    data = {"train": "<python>", key: "<python>" if is_object else str(rows), "max_prompt_tokens": 9999}
    settings = {"model": {"path": "a/model"}, "data": data | data_settings, "algorithm": {"name": "sft"}}
    config = load_config(settings | ({"reward": {"functions": "exact"}} if as_eval else {}))
    user_objects = UserObjects(rows={f"data.{key}": rows} if is_object else {})

    notices = []
    model_source = model_source_for(tokenizer, config, positions)
    setup = set_up_prompts(config, model_source, tools, [], user_objects, notices.append)
    (source,) = open_data_sources(config, user_objects, notices.append, training=not as_eval)
    dataset = source.build(setup, AnswerUsage(read_answers=True, required=as_eval), notices.append)
    return Built(dataset, notices, tokenizer, setup)


def trained_turns(demonstrations):
    """Return the tokens before each run of trained tokens, and that run."""
    turns = []
    for demonstration in demonstrations:
        start = 0
        for is_trained, run in itertools.groupby(demonstration.loss_mask):
            stop = start + len(list(run))
            if is_trained:
                turns.append((demonstration.tokens[:start], demonstration.tokens[start:stop]))
            start = stop
    return turns


def trained_texts(built, row=0):
    return [built.tokenizer.decode(tokens) for _, tokens in trained_turns(built.dataset[row].demonstrations)]
