"""Rejection sampling: SFT on the samples that a run or an evaluation has saved."""

import json
import math

import pytest
from support.chat_models import byte_tokenizer
from support.paths import TESTS
from support.sft_data import build_sft, trained_texts
from transformers import AutoTokenizer

from rollgrove.errors import InputError
from rollgrove.runs.files import read_lines, write_lines, write_text
from rollgrove.runs.samples import sample_lines
from rollgrove.types import Demonstration, Episode, Group, Prompt, Score, Trajectory
from rollgrove.utils.redaction import Redactor

STORED = TESTS / "stored" / "49cc34d"
TOKENIZER = byte_tokenizer()
END = "<|im_end|>"


def trajectory(*pieces, finish_reason="stop"):
    """`pieces` are in turn the model's text and an environment's."""
    result = Trajectory(text=pieces[-1].removesuffix(END), finish_reason=finish_reason)
    for index, piece in enumerate(pieces):
        tokens = TOKENIZER.encode(piece)
        result.tokens += tokens
        result.loss_mask += [index % 2 == 0] * len(tokens)
    if len(pieces) > 1:
        result.episode = Episode(TOKENIZER.encode("after reset"))
    return result


def group(index, trajectories, rewards):
    prompt = Prompt(index, TOKENIZER.encode(f"<|im_start|>q{index}"), f"q{index}", "7", {})
    return Group(prompt, trajectories, [Score(reward) for reward in rewards])


def save_run(folder, groups, max_bytes=math.inf, secrets=None):
    write_text(folder / "run.json", json.dumps({"format": 1, "experiment": {}, "plan": {}}))
    lines = sample_lines(1, groups, max_bytes, Redactor(secrets), TOKENIZER.decode)
    write_text(folder / "rollouts" / "step-000001.jsonl", lines)
    return folder


@pytest.fixture
def run(tmp_path):
    first = group(0, [trajectory(f"good{END}"), trajectory("lon", finish_reason="length")], [1.0, 0.0])
    second = group(1, [trajectory(f"call{END}", "result", f"done{END}"), trajectory(f"failed{END}")], [0.5, None])
    return save_run(tmp_path / "run [1]", [first, second])


@pytest.mark.parametrize(
    ("path", "files"),
    [
        ("sync", "sync/rollouts/*"),
        ("sync/rollouts", "sync/rollouts/*"),
        ("sync/eval", "sync/eval/*"),
        ("sync/rollouts/step-000002.jsonl", "sync/rollouts/*2.jsonl"),
        ("sync/evaluations/20261226-163749-67e5", "sync/evaluations/*/samples.jsonl"),
        ("*/evaluations/*/samples.jsonl", "*/evaluations/*/samples.jsonl"),
    ],
)
def test_the_samples_of_the_first_release_are_trained_on_their_stored_ids(path, files):
    built = build_sft(STORED / path, tokenizer=AutoTokenizer.from_pretrained(STORED / "start"))
    samples = [sample for file in sorted(STORED.glob(files)) for sample in read_lines(file)]
    assert samples
    for prompt, sample in zip(built.dataset, samples, strict=True):
        mask = [False] * len(sample["prompt_tokens"]) + [bool(value) for value in sample["loss_mask"]]
        assert prompt.demonstrations == (Demonstration(sample["prompt_tokens"] + sample["tokens"], mask),)
        assert (prompt.tokens, prompt.text) == (sample["prompt_tokens"], sample["prompt"])
    assert any("did not record whether" in notice for notice in built.notices) == ("evaluations" not in path)


def test_min_reward_filters_and_an_episode_keeps_its_mask(run):
    built = build_sft(run, min_reward=0.5)
    assert [trained_texts(built, row) for row in (0, 1)] == [[f"good{END}"], [f"call{END}", f"done{END}"]]
    assert built.texts == ["<|im_start|>q0", "after reset"]
    assert built.notices == [
        "data.train has 4 saved samples (1 with reward 0, 1 with reward 0.5, 1 with reward 1, 1 without a reward), "
        "and data.min_reward=0.5 keeps 2 of them.",
        "the saved samples were not thinned: they hold all of their 2 groups.",
    ]
    assert len(build_sft(run, min_reward=0).dataset) == 3
    with pytest.raises(InputError, match=r"none of the 4 saved samples in data.train reaches \(1 with reward 0, "):
        build_sft(run, min_reward=2)


def test_notices_tell_of_truncated_samples_and_unused_settings(run):
    built = build_sft(run, system_prompt="Be brief.")
    notices = "\n".join(built.notices)
    assert len(built.dataset) == 4 and "all are used" in notices
    assert "line 2), the saved sample was truncated" in notices
    assert "data.system_prompt: no effect on the saved samples" in notices


def test_notices_tell_of_thinning_and_redaction(tmp_path):
    groups = [group(index, [trajectory(f"it is made-up-password{END}")], [float(index)]) for index in range(5)]
    built = build_sft(save_run(tmp_path, groups, max_bytes=1, secrets={"password": "made-up-password"}))
    notices = "\n".join(built.notices)
    assert "thinned by log.rollout_mb, or by hand: they hold 2 of 5 groups" in notices
    assert "in 2 rows" in notices and "The token ids still hold it" in notices


def test_the_fingerprint_covers_the_mask(run):
    before = build_sft(run).dataset.fingerprint
    path = run / "rollouts" / "step-000001.jsonl"
    samples = read_lines(path)
    samples[0]["loss_mask"][0] = 0
    write_lines(path, samples)
    assert build_sft(run).dataset.fingerprint != before


def test_stored_ids_are_dropped_and_never_cut(run):
    assert build_sft(run, max_prompt_tokens=3, overlong="cut_left").dataset.overlong == 1
    assert build_sft(run, max_sequence_tokens=10).dataset.overlong_sequences == 1


def test_samples_of_another_vocabulary_are_refused(run):
    with pytest.raises(InputError, match=r"another vocabulary.*its text is '77b'"):
        build_sft(STORED / "sync", bad_rows="drop")
    with pytest.raises(InputError, match=r"another vocabulary.*the model has only"):
        build_sft(run, tokenizer=AutoTokenizer.from_pretrained(STORED / "start"))
    with pytest.raises(InputError, match=r"another vocabulary.*its rendered_prompt is"):
        build_sft(run, tokenizer=byte_tokenizer(special=["<|other|>"]))


@pytest.mark.parametrize(
    ("change", "message"),
    [({"loss_mask": [1]}, "damaged"), ({"tokens": "abcde"}, "damaged"), ({"loss_mask": [0] * 5}, "nothing to train")],
)
def test_a_damaged_sample_is_a_bad_row(run, change, message):
    path = run / "rollouts" / "step-000001.jsonl"
    first, *others = read_lines(path)
    write_lines(path, [first | change, *others])
    with pytest.raises(InputError, match=f"line 1 is a.* {message}"):
        build_sft(run)


def test_other_data_may_be_mixed_in_but_has_no_reward(run, tmp_path):
    write_lines(tmp_path / "own.jsonl", [{"prompt": "hi", "completion": "yo"}])
    train = [str(tmp_path / "own.jsonl"), str(run)]
    assert [prompt.text for prompt in build_sft(run, train=train).dataset] == ["hi", "q0", "q0", "q1", "q1"]
    with pytest.raises(InputError, match=r"min_reward is set, but .*own.jsonl, line 1 is not a sample"):
        build_sft(run, train=train, min_reward=1)


def test_a_run_without_samples_is_refused(run):
    (run / "rollouts" / "step-000001.jsonl").unlink()
    with pytest.raises(InputError, match="has no samples in rollouts/"):
        build_sft(run)
