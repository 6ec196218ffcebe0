"""The program that generates reasoning-gym's rows: `python -m rollgrove.data.reasoning_gym.generator`.

It is a process of its own so that a source has the same rows in every run, which resuming depends on. Several tasks
iterate over sets of strings, whose order depends on Python's hash seed, and that can be fixed only when a process
starts. Others draw from the global random generators or seed them, print, or never return under some options.

Its arguments are the pipe for its replies, and the seconds that one question may take. Requests come on stdin. Each
request and each reply is a pickle:

- A `GymSource` opens that source. The reply is its number.
- A source's number asks for its next item. The reply is a row, the text of a notice, or None after the last item.

The reply to either may also be an `InputError`.
"""

import contextlib
import hashlib
import itertools
import os
import pickle
import random
import signal
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from reasoning_gym import create_dataset

from rollgrove.data.reasoning_gym.options import checked_options
from rollgrove.data.reasoning_gym.source import GymSource
from rollgrove.errors import InputError
from rollgrove.types import Row
from rollgrove.utils.text import error_summary, excerpt, pluralize

# A change to one of these three changes the rows, and so no earlier run could be resumed.
_QUESTIONS_PER_TEST_QUESTION = 5
_CHUNK_SIZE = 500
_MAX_DRAWS_WITHOUT_A_ROW = 1000

_MAX_FAULTS_AT_START = 20
# Some tasks have no gold answer, but one valid answer under such a key of the metadata.
_EXAMPLE_ANSWER_KEYS = ("example_answer", "example_correct_answer")


def split_of(question: str) -> str:
    """Return a question's split. It depends only on the text, so no seed, size or option can make the splits overlap.

    Separate seeds would not be enough: an easy task draws the same question again and again.
    """
    return "test" if _stable_hash(question) % _QUESTIONS_PER_TEST_QUESTION == 0 else "train"


def _stable_hash(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8])


def _draws(source: GymSource, options: dict[str, Any]) -> Iterator[tuple[Any, int]]:
    """Yield the library's dataset and an index into it, without end."""
    # The library seeds item i with `seed + i`, so its seeds 1 and 2 share all items but one. NumPy takes 32 bits.
    first_seed = _stable_hash(f"seed {source.seed}") % 2**31
    # Some tasks plan all items at once, by the size. With a fixed size, a smaller source is the start of a larger one.
    for seed in itertools.count(first_seed, _CHUNK_SIZE):
        _seed_global_generators(seed)
        dataset = create_dataset(source.task, size=_CHUNK_SIZE, seed=seed, **options)
        for index in range(_CHUNK_SIZE):
            _seed_global_generators(seed + index)
            yield dataset, index


def _seed_global_generators(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)


def _checked_gold(dataset: Any, entry: dict[str, Any]) -> str | None:
    """Return an entry's gold answer, if the task has any. Raise if its own grader does not give that a score of 1.

    No sandbox is needed here, because the text is the library's own.
    """
    examples = [entry["metadata"].get(key) for key in _EXAMPLE_ANSWER_KEYS]
    gold: str | None = next((text.strip() for text in (entry["answer"], *examples) if text is not None), None)
    if gold is None:
        return None
    if not gold:
        raise ValueError("the gold answer is empty")
    score = dataset.score_answer(gold, entry | {"answer": gold})
    if score != 1:
        raise ValueError(f"the gold answer {excerpt(gold, 60)} scores {score:g}")
    return gold


def _items(source: GymSource, options: dict[str, Any], seconds_per_draw: int) -> Iterator[Row | str]:
    """Yield the source's rows, each with another question, and then the notices."""
    questions: set[str] = set()
    faults: list[str] = []
    draws_without_a_row = 0
    for dataset, index in _draws(source, options):
        signal.alarm(seconds_per_draw)
        draws_without_a_row += 1
        try:
            entry = dataset[index]
            is_wanted = split_of(entry["question"]) == source.split and entry["question"] not in questions
            gold = _checked_gold(dataset, entry) if is_wanted else None
        except Exception as error:
            faults.append(error_summary(error))
            is_wanted = False
        if is_wanted:
            questions.add(entry["question"])
            draws_without_a_row = 0
            yield entry | {"answer": gold, "data_source": source.task, "task_options": options}

        if not questions and len(faults) == _MAX_FAULTS_AT_START:
            raise InputError(f"The task makes no usable question ({faults[0]}). Change its options.")
        if len(questions) == source.size or draws_without_a_row == _MAX_DRAWS_WITHOUT_A_ROW:
            break
    yield from _notices(source, len(questions), faults)


def _notices(source: GymSource, num_rows: int, faults: list[str]) -> Iterator[str]:
    if not num_rows:
        raise InputError(f"The task has too few different questions for a {source.split} split. Widen its options.")
    if faults:
        yield f"skips {pluralize(len(faults), 'question')} that the library can't make or grade ({faults[0]})."
    if num_rows < source.size:
        yield (
            f"has {pluralize(num_rows, 'row')} and not {source.size:,}, because the task makes no more different "
            f"questions for the {source.split} split. For more, widen its options."
        )


def _reply(request: GymSource | int, sources: list[Iterator[Row | str]], seconds_per_draw: int) -> object:
    signal.alarm(seconds_per_draw)  # The signal ends this process, even inside C code or after its parent has died.
    try:
        if isinstance(request, GymSource):
            sources.append(_items(request, checked_options(request.task, request.options), seconds_per_draw))
            return len(sources) - 1
        return next(sources[request], None)
    except InputError as error:
        return error
    except Exception as error:
        return InputError(f"The task fails ({error_summary(error)}). Check its options.")
    finally:
        signal.alarm(0)


def main(reply_fd: int, seconds_per_draw: int) -> None:
    sources: list[Iterator[Row | str]] = []
    with os.fdopen(reply_fd, "wb") as replies, contextlib.suppress(EOFError):  # the parent has closed stdin
        while True:
            request = pickle.load(sys.stdin.buffer)
            replies.write(pickle.dumps(_reply(request, sources, seconds_per_draw)))
            replies.flush()


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]))
