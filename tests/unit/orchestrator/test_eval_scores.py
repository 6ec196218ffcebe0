"""The eval scores of scripted completions, through the real scorer and evaluator."""

import asyncio
import itertools

import pytest

from rollgrove import load_config
from rollgrove.data.dataset import PromptDataset
from rollgrove.monitor.score_table import describe_scores
from rollgrove.orchestrator.correctness import judge_correctness
from rollgrove.orchestrator.evaluation import Evaluator, RunEvaluator, comparison_id
from rollgrove.preflight.user_objects import collect_user_objects
from rollgrove.rewards.functions import load_extractor, load_rewards
from rollgrove.rewards.scorer import Scorer
from rollgrove.types import Episode, Prompt, Trajectory


def dataset_of(name, rows):
    dataset = PromptDataset(name)
    for index, row in enumerate(rows):
        dataset.rows += 1
        tokens = list(row["prompt"].encode())
        dataset.add(Prompt(index, tokens, row["prompt"], row.get("answer"), row, source=row.get("source")))
    return dataset


def evaluate(reward, rows, *overrides):
    """Return the scores and the printed table. A row's column `says` has its completions. `rows` may name its sets."""
    objects = collect_user_objects(None, None, {}, reward)
    base = {"model": {"path": "m"}, "data": {"train": "t"}, "reward": {"workers": 0}, "eval": {"temperature": 1}}
    config = load_config(base, overrides, objects.overrides)
    rewards = load_rewards(config, objects.functions, [])
    sets = rows if isinstance(rows, dict) else {"test": rows}
    datasets = [dataset_of(name, set_rows) for name, set_rows in sets.items()]
    episode_numbers = itertools.count()

    async def rollout(prompt, request):
        episode = Episode([next(episode_numbers)]) if prompt.row.get("random_opening") else None
        return [Trajectory([0], text=text, finish_reason="stop", episode=episode) for text in prompt.row["says"]]

    async def run():
        async with Scorer(rewards, load_extractor(config, rewards, {}, []), config.reward) as scorer:
            return await RunEvaluator({None: Evaluator(config, datasets, rollout, scorer)}).run()

    metrics, groups = asyncio.run(run())
    scores = {name.removeprefix("eval/"): value for name, value in metrics.items()}
    correctness = judge_correctness(rewards, groups)
    return scores, " ".join(describe_scores(scores, correctness.deciders, correctness.doubts).split())


def row(prompt, answer, *says, **columns):
    return {"prompt": prompt, "answer": answer, "says": says, **columns}


def at_k(scores):
    return {name: value for name, value in scores.items() if name.startswith(("pass@", "maj@"))}


def well_formed(completion):
    return float(completion.startswith("<a>"))


def is_right(completion, answer):
    return float(completion.strip("<a/>") == answer)


def is_right_by_row(completion, row):
    return is_right(completion, row["answer"])


@pytest.mark.parametrize("reward", ["exact", is_right_by_row])
def test_copies_with_their_own_index_are_one_question(reward):
    rows = [row(f"q{n % 5}", "1", "1" if n % 5 < 2 else "0", index=n, extra_info={"uid": str(n)}) for n in range(160)]
    scores, table = evaluate(reward, rows)
    assert (scores["prompts"], scores["rows"]) == (5, 160)
    assert scores["reward_stderr"] == pytest.approx(0.06**0.5)
    assert "all 5 0.400 ± 0.245" in table and "160 rows hold 5 distinct prompts" in table


def test_copies_score_like_more_samples_of_one_row():
    says = {"a": ["1", "2", "2.0", "3"], "b": ["2", "1", "1", "1"], "c": ["5", "5", "5", "5"]}
    single, _ = evaluate("last_number", [row(q, "2", *texts) for q, texts in says.items()], "eval.samples_per_prompt=4")
    copied, _ = evaluate("last_number", [row(q, "2", texts[n]) for n in range(4) for q, texts in says.items()])
    assert at_k(copied) == at_k(single)
    assert (copied["pass@4"], copied["maj@4"]) == pytest.approx((2 / 3, 1 / 3))
    assert copied["reward_stderr"] == single["reward_stderr"]


def test_a_majority_for_any_of_several_gold_answers_is_correct():
    says = {"a": ["1", "2", "2.0", "3"], "b": ["1", "2", "3", "3"]}  # the votes for two golds don't count together
    rows = [row(prompt, ["1", "2"], *texts) for prompt, texts in says.items()]
    scores, _ = evaluate("last_number", rows, "eval.samples_per_prompt=4")
    assert (scores["pass@1"], scores["maj@4"]) == (5 / 8, 1 / 2)


def test_sets_whose_rewards_give_0_to_each_other():
    def math_accuracy(completion, answer, row):
        return float(row["task"] == "math" and completion == answer)

    def code(completion, row):
        return float(row["task"] == "code" and completion == row["answer"])

    sets = {
        "math": [row("a", "1", "1", task="math"), row("b", "1", "0", task="math")],
        "code": [row("c", "x", "x", task="code")],
        "hard": [row("d", "x", "y", task="code")],
    }
    scores, _ = evaluate([math_accuracy, code], sets)
    assert [scores[f"{prefix}pass@1"] for prefix in ("", "set/math/", "set/code/", "set/hard/")] == [0.5, 0.5, 1, 0]


@pytest.mark.parametrize("gold, right, wrong", [("A", "A", "C"), (["1", "2"], "2", "3")])
def test_a_point_for_the_format_is_no_pass_with_a_letter_or_a_list_as_the_gold(gold, right, wrong):
    def total(completion, answer):
        return well_formed(completion) + (completion.strip("<a/>") in answer)

    assert "pass@1" not in evaluate(total, [row("q", gold, f"<a>{wrong}</a>")])[0]
    assert evaluate(total, [row("q", gold, right)])[0]["pass@1"] == 1


def test_a_name_with_information_in_it_is_no_format_check():
    def has_information(completion):
        return float(completion == "1")

    assert evaluate(has_information, [row("a", "1", "1"), row("b", "1", "0")])[0]["pass@1"] == 0.5


def test_a_question_with_more_copies_has_no_more_weight():
    scores, _ = evaluate("exact", [row("a", "1", "1")] * 6 + [row("b", "1", "0")] * 2)
    assert scores["reward"] == scores["parts/exact"] == 0.5
    assert at_k(scores) == {"pass@1": 0.5, "pass@2": 0.5, "maj@2": 0.5}


def test_greedy_copies_and_a_set_given_twice_add_no_samples():
    rows = [row("a", "1", "1"), row("b", "1", "0")]
    greedy, _ = evaluate("exact", rows * 4, "eval.temperature=0")
    twice, _ = evaluate("exact", {"one": rows, "two": rows})
    assert at_k(greedy) == at_k(twice) == {"pass@1": 0.5}
    assert (twice["prompts"], twice["set/two/prompts"], twice["reward_stderr"]) == (2, 2, pytest.approx(0.5))


def test_one_prompt_with_two_gold_answers_is_two_questions():
    rows = [{"prompt": "a", "says": ["1"], "reward_model": {"ground_truth": gold}} for gold in "1212"]
    scores, _ = evaluate(lambda completion, row: completion == row["reward_model"]["ground_truth"], rows)
    assert (scores["prompts"], scores["pass@2"]) == (2, 0.5)


@pytest.mark.parametrize(
    ("columns", "num_questions"),
    [
        ([{"seed": n} for n in range(4)], 4),
        ([{"seed": n % 2} for n in range(4)], 2),
        ([{}] * 4, 4),
        ([{"level": n % 2, "random_opening": True} for n in range(4)], 4),
    ],
)
def test_an_environment_makes_its_own_questions(columns, num_questions):
    rows = [row("play", None, "1", **more) for more in columns]
    assert evaluate(well_formed, rows, "episode.environment=game:Game")[0]["prompts"] == num_questions


def test_only_data_with_copies_has_another_test_id_than_in_version_1(monkeypatch):
    config = load_config({"model": {"path": "m"}, "data": {"train": "t"}, "reward": {"functions": "exact"}})
    datasets = [dataset_of("test", [row(prompt, "1") for prompt in prompts]) for prompts in ("ab", "aa")]
    ids = [comparison_id(config, [dataset]) for dataset in datasets]
    monkeypatch.setattr("rollgrove.orchestrator.evaluation.count_questions", lambda *_: 2)
    assert [comparison_id(config, [each]) == known for each, known in zip(datasets, ids, strict=True)] == [True, False]


def summed(completion, answer):
    return well_formed(completion) + is_right(completion, answer)


def summed_with_acc(completion, answer):
    return {"score": summed(completion, answer), "acc": bool(is_right(completion, answer))}


def named(name, function, **entry):
    return {"function": function, "name": name, **entry}


def well_formed_by_row(completion, row):
    return well_formed(completion)


@pytest.mark.parametrize(
    ("reward", "all_wrong", "half_right"),
    [
        (summed_with_acc, 0, 0.5),
        (summed, None, None),
        ([well_formed, is_right], 0, 0.5),
        ([named("format_reward", well_formed_by_row), named("other", is_right_by_row)], 0, 0.5),
        ([named("first", well_formed_by_row), named("accuracy", is_right_by_row, weight=0)], 0, 0.5),
        ([named("first", well_formed_by_row), named("second", is_right_by_row)], 0, None),
        ([well_formed, named("signed", lambda completion, answer: 2 * is_right(completion, answer) - 1)], 0, 0.5),
        ([well_formed, named("doubled", lambda completion, answer: 2 * is_right(completion, answer))], 0, None),
        ([well_formed, {"function": "last_number", "weight": 0.2}], 0, 0.5),
        ([{"function": "regex", "kwargs": {"pattern": "<a>"}}], None, None),
        ([{"function": "regex", "kwargs": {"pattern": "<a>"}}, lambda completion: 0.3], None, None),
        (lambda completion, answer: summed_with_acc(completion, answer) if answer in completion else 0.1, None, 0.5),
    ],
)
def test_pass_at_k_counts_correct_answers_or_is_absent(reward, all_wrong, half_right):
    wrong = [row("a", "4", "<a>7</a>"), row("b", "12", "<a>7</a>")]
    assert evaluate(reward, wrong)[0].get("pass@1") == all_wrong
    scores, table = evaluate(reward, [row("a", "4", "<a>4</a>"), wrong[1]])
    assert scores.get("pass@1") == half_right
    assert ("There is no pass@k" in table) == (half_right is None)


@pytest.mark.parametrize(
    ("prompt", "gold", "says"),
    [("a", "1000", "1,000.0"), ("a", "0.5", "1/2"), ("a", "2", "C"), ("make 24", "24", "3*8"), ("a", "Rome", "ROME")],
)
def test_a_correct_answer_in_another_spelling_passes(prompt, gold, says):
    assert evaluate(lambda completion, answer: 1.0, [row(prompt, gold, says)])[0]["pass@1"] == 1


def test_acc_by_data_source():
    def by_source(completion, answer, row):
        return is_right(completion, answer) if row["source"] == "plain" else summed_with_acc(completion, answer)

    says = {"easy": "<a>4</a>", "hard": "<a>7</a>", "plain": "4"}
    scores, table = evaluate(by_source, [row("a", "4", text, source=source) for source, text in says.items()])
    assert [scores[f"source/{source}/acc"] for source in says] == [1, 0, 1]
    assert scores["acc"] == scores["pass@1"] == pytest.approx(2 / 3)
    assert "reward acc pass@1" in table and "source hard 1 1.000 0.000 0.000" in table


def test_sets_with_a_reward_each():
    def maths(completion, answer, row):
        return is_right(completion, answer) if row["task"] == "maths" else None

    def code(completion, row):
        return row["passed"] if row["task"] == "code" else None

    def sets(passed):
        return {
            "maths": [row("a", "4", "4", task="maths")],
            "code": [row(prompt, None, "x", task="code", passed=passed) for prompt in "bcd"],
        }

    form = named("format", well_formed)
    scores, _ = evaluate([form, maths, code], sets(passed=0))
    assert [scores[f"{prefix}pass@1"] for prefix in ("", "set/maths/", "set/code/")] == [0.25, 1, 0]

    for rewards in ([maths, code], [maths, form]):
        scores, table = evaluate(rewards, sets(passed=0.5))
        assert "pass@1" not in scores and scores["set/maths/pass@1"] == 1
        assert "set maths 1 1.000 1.000" in table and "Some prompts have no pass@k" in table


def test_a_failed_sample_does_not_remove_its_prompt_from_the_larger_k():
    def check(completion, answer):
        return float(int(completion) == int(answer))

    rows = [row("a", "1", "1", "1", "1", "fails"), row("b", "1", "0", "0", "0", "0")]
    scores, _ = evaluate(check, rows, "eval.samples_per_prompt=4")
    assert scores["failed"] == 1 and at_k(scores) == {"pass@1": 0.5, "pass@2": 0.5, "pass@4": 0.5}


def test_the_table_does_not_round_a_few_truncated_completions_to_none():
    scores, _ = evaluate("exact", [row("a", "1", "1")])
    assert "Under 1% of the completions reached" in describe_scores(scores | {"length/truncated": 0.004})
