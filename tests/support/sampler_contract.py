"""The contract tests that every rollout back end must pass."""

import asyncio
import copy
import math

import pytest
import torch

from rollgrove import RunError
from rollgrove.model.detokenizer import Detokenizer
from rollgrove.rollout.pool import SamplerPool
from rollgrove.types import GenerationRequest, SamplingParams
from rollgrove.utils.runtime import Runtime, gather
from support import reference
from support.components import learner_of
from support.models import EOS, TOKENS, tiny_model, tiny_tokenizer

DETOKENIZER = Detokenizer(tiny_tokenizer(), frozenset([EOS]))
PROMPT = [4, 5, EOS, *range(6, 22)] * 9  # longer than a block of vLLM's prefix cache
CONTEXT = 1200


def contract_model(seed=0):
    return tiny_model("llama-tied", seed, hidden_size=128, head_dim=64, initializer_range=0.05)


@torch.no_grad()
def nudge(model, by):
    """Add Gaussian noise with the standard deviation `by` to all weights."""
    for weight in model.parameters():
        weight += by * torch.randn_like(weight)


def max_logprob_gap(model, completions, temperature=1.0, prompt=PROMPT):
    """Return the largest difference between the completions' log-probs and those that `model` gives."""
    expected = torch.cat(
        reference.logprobs(model, [(prompt, completion.tokens) for completion in completions], temperature)
    )
    return (
        (expected - torch.tensor([logprob for completion in completions for logprob in completion.logprobs]))
        .abs()
        .max()
    )


class SamplerContract:
    """The tests of one `RolloutBackend`. A subclass, whose name must start with `Test`, provides two things:

    - The fixture `make_backend`: a function `(learner, spec, detokenizer, compute)` that returns the back end.
    - The attribute `weight_loading_method`: the class and the name of the async method that loads weights into a
      worker. One test disables that method, to check that the back end notices.
    """

    @pytest.fixture
    def run_with_sampler(self, make_backend):
        """Return a function that runs `async check(sampler, model)`, after syncing the model's weights as version 0."""

        def run(check, detokenizer=DETOKENIZER):
            model, runtime = contract_model(), Runtime()
            learner, _, spec = learner_of(model, compute=runtime.compute)

            async def main():
                self.backend = make_backend(learner, spec, detokenizer, runtime.compute)
                sampler = SamplerPool(self.backend, 0, pytest.fail)
                try:
                    await sampler.update_weights(0)
                    await check(sampler, model)
                finally:
                    await sampler.close()

            runtime.run(main())

        return run

    @pytest.mark.parametrize("temperature", [0.5, 1.0, 1.5])
    def test_logprobs_are_the_models_at_the_temperature(self, run_with_sampler, temperature):
        async def check(sampler, model):
            completions = await sampler.generate(GenerationRequest(PROMPT, 7, SamplingParams(12, temperature), (1,)))
            assert len(completions) == 7 and len({tuple(completion.tokens) for completion in completions}) > 1
            assert max_logprob_gap(model, completions, temperature) < 1e-4
            assert sampler.tokens_generated == sum(len(completion.tokens) for completion in completions)
            assert all(
                completion.versions == [0] * len(completion.tokens)
                and completion.loss_mask == [True] * len(completion.tokens)
                for completion in completions
            )

        run_with_sampler(check)

    @pytest.mark.parametrize("options", [{"top_k": 3}, {"top_p": 0.3}])
    def test_truncation_is_obeyed_and_never_renormalises_a_logprob(self, run_with_sampler, options):
        async def check(sampler, model):
            completions = await sampler.generate(GenerationRequest(PROMPT, 64, SamplingParams(1, **options), (2,)))
            probs, order = model(torch.tensor([PROMPT])).logits[0, -1].softmax(-1).sort(descending=True)
            allowed = order[: options.get("top_k") or int((probs.cumsum(0) < 0.3).sum()) + 1]
            assert {completion.tokens[0] for completion in completions} == set(allowed.tolist())
            assert (
                all(math.isnan(completion.logprobs[0]) for completion in completions)
                or max_logprob_gap(model, completions) < 1e-4
            )

        run_with_sampler(check)

    def test_greedy(self, run_with_sampler):
        async def check(sampler, model):
            ((completion,),) = await gather(
                [sampler.generate(GenerationRequest(PROMPT, 1, SamplingParams(8, 0.0), (3,)))]
            )
            logits = model(torch.tensor([PROMPT + completion.tokens])).logits[0, len(PROMPT) - 1 : -1]
            assert completion.tokens == logits.argmax(-1).tolist() and max_logprob_gap(model, [completion]) < 1e-4

        run_with_sampler(check)

    def test_finish_reasons_and_text(self, run_with_sampler):
        async def check(sampler, _):
            completions = await sampler.generate(
                GenerationRequest(PROMPT, 96, SamplingParams(10, 2.0, stop=("a",)), (4,))
            )
            endings = set()
            for completion in completions:
                text = DETOKENIZER.text(completion.tokens)
                assert EOS not in completion.tokens[:-1] and "a" not in DETOKENIZER.text(
                    completion.tokens[:-1], special=True
                )
                if completion.tokens[-1] == EOS or "a" in TOKENS[completion.tokens[-1]]:
                    assert (completion.finish_reason, completion.text) == ("stop", "".join(text.partition("a")[:2]))
                else:
                    assert (completion.finish_reason, completion.text, len(completion.tokens)) == ("length", text, 10)
                endings.add("eos" if completion.tokens[-1] == EOS else completion.finish_reason)
            assert endings == {"eos", "stop", "length"}

        run_with_sampler(check)

    def test_concurrent_requests_keep_their_own_prompts_and_streams(self, run_with_sampler):
        async def check(sampler, model):
            prompts = [PROMPT[: 1 + 7 * number] for number in range(12)] + [PROMPT] * 2
            requests = [
                GenerationRequest(prompt, 3, SamplingParams(9), (5, n), high_priority=n == 7)
                for n, prompt in enumerate(prompts)
            ]
            groups = await gather(map(sampler.generate, requests))
            assert all(
                max_logprob_gap(model, group, prompt=prompt) < 1e-4
                for prompt, group in zip(prompts, groups, strict=True)
            )
            assert not {tuple(completion.tokens) for completion in groups[-1]} >= {
                tuple(completion.tokens) for completion in groups[-2]
            }

        run_with_sampler(check)

    def test_after_a_large_update_the_same_prompt_gets_the_new_weights(self, run_with_sampler):
        async def check(sampler, model):
            request = GenerationRequest(PROMPT, 4, SamplingParams(8), (6,))
            for version in (1, 2):
                before, old = await sampler.generate(request), copy.deepcopy(model)
                await sampler.release_memory()
                nudge(model, 0.02)
                await sampler.update_weights(version)
                after = await sampler.generate(request)
                assert (
                    max_logprob_gap(old, before) < 1e-4 < 0.05 < max_logprob_gap(old, after)
                    and max_logprob_gap(model, after) < 1e-4
                )
                assert {version for completion in after for version in completion.versions} == {version}

        run_with_sampler(check)

    def test_a_running_sample_continues_through_a_weight_sync(self, run_with_sampler):
        async def check(sampler, model):
            long = asyncio.ensure_future(sampler.generate(GenerationRequest(PROMPT, 2, SamplingParams(1000), (7,))))
            await sampler.generate(GenerationRequest(PROMPT, 1, SamplingParams(3), (8,)))
            old = copy.deepcopy(model)
            nudge(model, 0.02)
            await sampler.update_weights(1)
            assert not long.done()
            assert (
                max_logprob_gap(model, await sampler.generate(GenerationRequest(PROMPT, 2, SamplingParams(5), (9,))))
                < 1e-4
            )
            for completion in await long:
                assert (
                    len(completion.tokens) == 1000
                    and completion.versions[0] == 0
                    and sorted(completion.versions) == completion.versions
                )
                expected = reference.logprobs(old, [(PROMPT, completion.tokens)])[0]
                errors = (expected - torch.tensor(completion.logprobs)).abs()
                assert errors[0] < 1e-4 < 0.01 < errors[-100:].mean()

        run_with_sampler(check, Detokenizer(tiny_tokenizer(), frozenset()))

    @pytest.mark.parametrize("size", [1e-5, 0.02])
    def test_a_sync_that_does_nothing_stops_the_run(self, run_with_sampler, monkeypatch, size):
        async def do_nothing(*_):
            pass

        async def check(sampler, model):
            monkeypatch.setattr(*self.weight_loading_method, do_nothing)
            nudge(model, size)
            with pytest.raises(RunError, match="the weight sync after step 1 failed"):
                await sampler.update_weights(1)

        run_with_sampler(check)
