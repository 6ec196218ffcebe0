"""The sweep over model families must tell a right step from a wrong one."""

import pytest
from sweep import results
from sweep.cases import TextCase
from sweep.one_step import check

from rollgrove.model.fallback_policy import FallbackPolicy
from rollgrove.model.loading import find


@pytest.mark.slow
@pytest.mark.parametrize(("excess", "outcome"), [(0.0, results.FALLBACK), (1e-3, results.WRONG)])
def test_a_gradient_that_is_slightly_too_large_is_wrong(tmp_path, monkeypatch, excess, outcome):
    right = FallbackPolicy.logprobs

    def with_larger_gradient(*arguments, **options):
        logprobs = right(*arguments, **options)
        return logprobs + excess * (logprobs - logprobs.detach())

    monkeypatch.setattr(FallbackPolicy, "logprobs", with_larger_gradient)
    assert check(TextCase("bloom"), tmp_path).outcome == outcome


def test_an_unexpected_refusal_of_a_working_model_is_a_failure(tmp_path, monkeypatch):
    monkeypatch.setattr(find, "find_obstacle", lambda _: "which this test refuses")
    result = check(TextCase("llama"), tmp_path)
    assert result.outcome == results.WRONGLY_REFUSED and result.is_failure


def test_the_table_has_one_row_for_the_families_with_the_same_reason():
    rows = [
        results.Result(family, "text", results.REFUSED, f"it is a {family} model (error {family}). Use another.")
        for family in ("xlm", "bert")
    ]
    assert results.markdown_table(rows).splitlines()[2:] == ["| refused: it is a model (2) | bert, xlm |"]
