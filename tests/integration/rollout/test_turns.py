"""Whole runs agree with the model on where its turn ends, and on which part of the turn is thinking."""

import pytest
from support.chat_models import CHATML, HELLO, byte_tokenizer, save_chat_model

from rollgrove import InputError

SETTINGS = ["rollout.temperature=0.1", "rollout.max_new_tokens=40", "train.steps=1"]
ROWS = [{"prompt": HELLO, "answer": "42"}] * 2


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    """A model whose EOS is not its end of turn, and which thinks between special tokens."""
    tokenizer = byte_tokenizer(CHATML, "<eos>", ["<|im_start|>", "<|im_end|>", "<|think|>", "<|/think|>"])
    completion = "<|think|>maybe 7<|/think|>42<|im_end|>\n<|im_start|>user\nnow 9"
    return save_chat_model(tmp_path_factory.mktemp("thinker"), tokenizer, [completion])


def test_rewards_get_one_turn_in_two_parts_and_the_grader_reads_the_response(project, thinker):
    seen = set()

    def record(completion, reasoning, response, finish_reason):
        seen.add((completion, reasoning, response, finish_reason))
        return 0.0

    run = project.train(*SETTINGS, model=thinker, data=ROWS, reward=[record, "last_number"])
    assert seen == {("maybe 742", "maybe 7", "42", "stop")}
    assert run.metrics[-1]["reward/parts/last_number"] == 1


def test_a_prompt_to_which_the_user_has_applied_the_template_ends_at_its_end_of_turn(project, thinker, capsys):
    rows = [{"prompt": "<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n", "answer": "42"}] * 2
    run = project.train(*SETTINGS, "data.chat_template=false", model=thinker, data=rows, reward="exact")
    assert run.metrics[-1]["reward/parts/exact"] == 1
    assert "the chat template ends a turn with '<|im_end|>'" in capsys.readouterr().out


def test_rewards_and_votes_after_a_prefill_with_bad_and_alternative_golds(project):
    tokenizer = byte_tokenizer()
    messages = [*HELLO, {"role": "assistant", "content": r"\boxed{"}]
    prompt = tokenizer.apply_chat_template(messages, continue_final_message=True, tokenize=False)
    model = save_chat_model(project.path / "model", tokenizer, ["42}<|im_end|>"], prompt)
    rows = [{"prompt": messages, "answer": answer} for answer in (["7", "4.2e1"], ["N/A"], "42", "")]
    settings = [*SETTINGS, "data.bad_rows=drop"]
    run = project.train(*settings, model=model, data=rows, reward="math")
    assert run.metrics[-1]["reward/parts/math"] == 1
    run = project.train(*settings, "ttrl.votes_per_prompt=4", "output=ttrl", model=model, data=rows, reward="math")
    assert run.metrics[-1]["ttrl/label_accuracy"] == 1


def test_ttrl_votes_on_the_response(project, thinker):
    run = project.train(*SETTINGS, "ttrl.votes_per_prompt=4", model=thinker, data=ROWS, reward="last_number")
    assert run.metrics[-1]["ttrl/label_accuracy"] == 1


@pytest.mark.parametrize("tags, parts", [("[]", ("", "maybe 742")), ("[may, '7']", ("be", "42"))])
def test_thinking_tags_replace_the_detected_ones(project, thinker, tags, parts):
    seen = set()

    def record(reasoning, response):
        seen.add((reasoning, response))
        return 0.0

    project.train(*SETTINGS, f"rollout.thinking_tags={tags}", model=thinker, data=ROWS, reward=record)
    assert seen == {parts}


@pytest.mark.parametrize("tags", ["<think>", "['##', '##']"])
def test_thinking_tags_must_be_a_pair_of_different_markers(project, tags):
    with pytest.raises(InputError, match="Give a start marker and an end marker"):
        project.train(f"rollout.thinking_tags={tags}")


def test_an_episode_has_each_end_of_turn_once_if_that_is_not_a_token(project):
    tokenizer = byte_tokenizer(CHATML, "<eos>", special=[])
    model = save_chat_model(project.path / "model", tokenizer, ["42<|im_end|>\n<|im_start|>user\nnow 9"])
    seen = set()

    class Asker:
        def reset(self):
            pass

        def step(self, completion):
            return "again"

    def record(tokens):
        seen.add(tokenizer.decode(tokens))
        return 0.0

    limits = ["episode.max_turns=2", "rollout.max_new_tokens=70"]
    project.train(*SETTINGS, *limits, model=model, data=ROWS, reward=record, environment=Asker)
    (text,) = seen
    assert text.startswith("42<|im_end|>\n<|im_start|>user\nagain<|im_end|>\n<|im_start|>assistant\n")
