import pytest

from rollgrove.rewards.outcomes import CallFailure
from rollgrove.utils.redaction import HIDDEN, Redactor, without_secrets


@pytest.mark.parametrize(
    ("name", "value", "redacted"),
    [
        ("OPENAI_API_KEY", "x", HIDDEN),
        ("Authorization", "Bearer abc", HIDDEN),
        ("token", "0123456789abcdef0123", HIDDEN),
        ("anything", "hf_" + "aB3" * 11, HIDDEN),
        ("url", "https://host/v1?api_key=abcdefgh12&x=1", f"https://host/v1?api_key={HIDDEN}&x=1"),
        ("password", 12345678, HIDDEN),
        ("api_key", "EMPTY", None),
        ("api_key_env", "JUDGE_KEY", None),
        ("eos_token", "<|im_end_of_the_turn_2|>", None),
        ("answer_key", "reward_model.ground_truth", None),
        ("secret", "apple", None),
        ("ssh_key", "/home/someone/.ssh/id_ed25519", None),
        ("system_prompt", "Write to http://me@example.org please", None),
    ],
)
def test_what_counts_as_a_secret(name, value, redacted):
    assert without_secrets({"kwargs": [{name: value}]}) == {"kwargs": [{name: redacted or value}]}


def test_a_shortened_traceback_never_begins_in_the_middle_of_a_secret():
    secret = "0123456789" * 4
    for num_words in range(0, 3000, 7):
        failure = CallFailure.from_exception(ValueError(f"{secret}{' x' * num_words}"))
        assert "89" not in Redactor({"api_key": secret})(failure.error)
