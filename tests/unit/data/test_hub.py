"""Subsets, slices and revisions. A folder in the hub's layout goes through the same calls as a hub name."""

from pathlib import Path

import datasets
import pytest
from support.components import config_with
from support.reading import read

from rollgrove import InputError
from rollgrove.utils.text import error_summary

SUBSETS = ["easy", "hard", *(f"a_long_name_of_subset_{number}" for number in range(50))]


def numbered(name, count):
    return datasets.Dataset.from_list([{"prompt": f"{name}{number}"} for number in range(count)])


def prompts(source, key="data.train"):
    return " ".join(row[0] for row in read(source, key).rows)


@pytest.fixture
def repository(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    numbered("a", 4).to_parquet("repo/a.parquet")
    numbered("b", 2).to_parquet("repo/b.parquet")
    files = "[{split: train, path: a.parquet}, {split: test, path: b.parquet}]"
    configs = "".join(f"- {{config_name: {name}, data_files: {files}}}\n" for name in SUBSETS)
    Path("repo/README.md").write_text(f"---\nconfigs:\n{configs}---\n")


def test_subsets_and_slices(repository):
    assert prompts("repo:hard") == "a0 a1 a2 a3"
    assert prompts("repo:hard", "data.eval") == "b0 b1"
    assert prompts("repo:hard:train[-25%:]+test") == "a3 b0 b1"
    (source,) = config_with(["data.train=repo:hard:train[1:3]"]).data.train
    assert prompts(source) == "a1 a2"
    with pytest.raises(InputError, match="only hub datasets have revisions"):
        read("repo@v2:hard")


def test_the_librarys_list_of_subsets_is_not_cut_off(repository):
    with pytest.raises(InputError) as error:
        read("repo:train")
    assert all(name in str(error.value) for name in SUBSETS)


def test_slices_of_a_saved_dataset(tmp_path):
    datasets.DatasetDict(train=numbered("a", 4)).save_to_disk(tmp_path)
    assert prompts(f"{tmp_path}:train[:2]") == "a0 a1"
    assert prompts(f"{tmp_path}:train[3:99]") == "a3"
    assert prompts(f"{tmp_path}:train[9:]") == ""
    for split in ("test[:2]", "train[1]", "train[:200%]"):
        with pytest.raises(InputError, match=r"has the splits train\. Write a part of one as"):
            read(f"{tmp_path}:{split}")


@pytest.mark.parametrize(
    ("source", "request_made"),
    [
        ("org/sums@v1.0:train[:1]", ("org/sums", None, "v1.0")),
        ("org/sums@refs/pr/3:main:train[:1]", ("org/sums", "main", "refs/pr/3")),
        ("org/sums:main:train[:1]@e53f048", ("org/sums", "main", "e53f048")),
    ],
)
def test_a_revision_is_passed_to_the_library(monkeypatch, source, request_made):
    requests = []

    def load(name, subset, revision):
        requests.append((name, subset, revision))
        return {"train": numbered("a", 3)}

    monkeypatch.setattr(datasets, "load_dataset", load)
    assert prompts(source) == "a0"
    assert requests == [request_made]


def test_a_quoted_error_keeps_its_later_lines_and_its_end():
    assert error_summary(OSError("It failed.\n\n  Log in first.")) == "OSError: It failed. Log in first."
    summary = error_summary(OSError("It failed. " + "x" * 10**6 + " Log in first."))
    assert summary.endswith("Log in first.") and len(summary) < 1100
