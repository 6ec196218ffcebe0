import itertools
import statistics

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollgrove.data.readers.sources import source_names
from rollgrove.orchestrator.eval_metrics import PromptResults, majority_at, pass_at, score_metrics
from rollgrove.rewards.voting import VoteTally


@given(st.lists(st.booleans(), min_size=1, max_size=8), st.integers(1, 8))
def test_pass_at_k_is_the_mean_over_all_subsets(is_correct, k):
    subsets = list(itertools.combinations(is_correct, k))
    assert pass_at(k, [*is_correct, None]) == (pytest.approx(statistics.fmean(map(any, subsets))) if subsets else None)


def test_majority_at_k_by_hand():
    tally = VoteTally([None] * 8, [0, 1, 1, 0, None, None, 6, 1], [None] * 8)
    is_correct = [pool == 1 for pool in tally.clusters]
    assert [majority_at(k, is_correct, tally) for k in (2, 4, 8)] == [1 / 4, 0, 1]


def test_the_standard_error_is_over_prompts():
    scores = score_metrics(
        [PromptResults(rewards, None, None) for rewards in ([1, 1], [0, None], [1, 0], [None, None])]
    )
    assert scores == {"reward": 0.5, "reward_stderr": pytest.approx(0.5 / 3**0.5), "prompts": 4}


@pytest.mark.parametrize(
    ("sources", "names"),
    [
        (["/my/project/test.jsonl", "/my/project/aime.JSON.gz"], ["test", "aime"]),
        (["gsm8k/test.parquet", "math/test.parquet", "amc/*.csv"], ["gsm8k-test", "math-test", "amc"]),
        (["a/b/test.csv", "c/b/test.csv"], ["b-test", "b-test-2"]),
    ],
)
def test_the_names_of_eval_sets(sources, names):
    assert source_names(sources) == names
