"""The GPU scheduler's recurrent states under random traffic. Here a state is the list of tokens that it has seen."""

import random

import pytest
from support.scheduler_simulation import DETOKENIZER

from rollgrove.model.cuda.inputs import PAGE_TOKENS, ZERO_STATE_SLOT
from rollgrove.rollout.builtin.cuda.length_forecast import LengthStatistics
from rollgrove.rollout.builtin.cuda.scheduler import DECODE_STEPS, Scheduler
from rollgrove.rollout.requests import RequestState
from rollgrove.types import GenerationRequest, SamplingParams


def carry_out(schedule, states, kv):
    """`kv` has, for each page, the tokens of its sequence up to the last one that was written."""
    for tokens, start, pages, slots, _ in schedule.prefills:
        tokens = tokens.tolist()
        assert states[slots.initial] == tokens[:start]
        assert all(kv[pages[page]] == tokens[: (page + 1) * PAGE_TOKENS] for page in range(start // PAGE_TOKENS))
        write_pages(kv, tokens, start, pages)
        states |= {slot: tokens[:length] for length, slot in slots.snapshots.items()}
        states[slots.own] = tokens
    kv |= {target: kv[source] for source, target in schedule.page_copies}
    states |= {target: states[source] for source, target in schedule.state_copies}


def write_pages(kv, tokens, start, pages):
    for page in range(start // PAGE_TOKENS, -(-len(tokens) // PAGE_TOKENS)):
        kv[pages[page]] = tokens[: (page + 1) * PAGE_TOKENS]


@pytest.mark.parametrize(("pages", "rows", "snapshots"), [(7, 1, 1), (9, 4, 1), (14, 5, 3), (200, 6, 40)])
def test_every_sequence_has_the_state_and_the_kv_of_its_own_tokens(pages, rows, snapshots):
    rng = random.Random(0)
    lengths = LengthStatistics(80)
    for _ in range(500):  # so that too many are admitted, and some are preempted
        lengths.record(1)
    scheduler = Scheduler(pages, rows, lengths, snapshots)
    states = {ZERO_STATE_SLOT: []}
    kv = {}
    history = [[4] * 300]
    for step in range(400):
        if step % 4 == 0 or not scheduler.running:
            prompt = [*rng.choice(history)[: rng.choice([0, 63, 64, 128, 130, 192, 300])], rng.randrange(4, 6)]
            sampling = SamplingParams(rng.choice([1, 20, 80]))
            request = GenerationRequest(prompt, rng.choice([1, 3]), sampling, (step,), previous_turn_tokens=0)
            scheduler.add([RequestState(request, DETOKENIZER)])
        if step % 90 == 0:
            scheduler.weights_changed()
        carry_out(scheduler.schedule(), states, kv)
        for sequence in scheduler.running:
            before = sequence.computed_tokens().tolist()
            assert states[sequence.state_slot] == before
            for page in range(-(-len(before) // PAGE_TOKENS)):
                assert kv[sequence.pages[page]] == before[: (page + 1) * PAGE_TOKENS]
            sequence.sample.extend([rng.randrange(4, 6)] * DECODE_STEPS, [0.0] * DECODE_STEPS, 0)
            after = states[sequence.state_slot] = sequence.computed_tokens().tolist()
            write_pages(kv, after, len(before), sequence.pages)
            history = [*history[-5:], after]
        scheduler.remove_finished()
    assert states[ZERO_STATE_SLOT] == [] and max(states) <= rows + snapshots
