"""Time TRL's `GRPOTrainer`, without vLLM, on a `Work`.

Wherever there is a choice, TRL gets the faster one. Its weights and optimizer are in bf16, while rollgrove keeps them
in fp32.
"""

import math
import os
import random
import tempfile
import threading
import time
from collections import Counter
from importlib.metadata import version

import torch
from datasets import Dataset
from gpu_models import END_OF_TEXT, MODELS
from gpu_peaks import synchronized_time
from gpu_rollgrove import peak_memory
from gpu_roofline import kv_bytes_per_token
from gpu_work import WARM_UP_STEPS, Work, forced_token
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import LogitsProcessorList, TrainerCallback
from transformers.generation.continuous_batching import RequestState
from trl import GRPOConfig, GRPOTrainer
from workloads import text_hash

# cuDNN builds a plan for each new shape, and every decode step of `generate` has a new one.
DECODE_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
# It divides the prompts' length. TRL's default would pad them, and the mask would keep `generate` from FlashAttention.
PAD_TO = 64
# Left free beside a micro-batch, for the chunks of logits and for fragmentation.
RESERVE_BYTES = 4 * 2**30
PROGRESS_WINDOW_SECONDS = 15


def _divisors(number: int) -> list[int]:
    """Return the divisors of `number`, from the largest to the smallest."""
    return [divisor for divisor in range(number, 0, -1) if number % divisor == 0]


def _weight_bytes(model) -> int:
    return sum(weight.nbytes for weight in model.parameters())


def _largest_generation_batch(model, work: Work) -> int:
    """Return the most samples, in whole groups, whose full-length KV fits beside the gradients and AdamW's moments."""
    free = torch.cuda.mem_get_info()[0] - 3 * _weight_bytes(model) - RESERVE_BYTES
    group_bytes = work.samples * (work.prompt_tokens + work.longest) * kv_bytes_per_token(MODELS[work.model])
    return work.samples * next((groups for groups in _divisors(work.prompts) if groups * group_bytes <= free), 1)


def _largest_micro_batch(model, work: Work, generation_batch: int) -> int | None:
    """Return the most full-length samples that fit in a pass, found by trying. Return None if not even one fits."""
    fitting = None
    for size in reversed(_divisors(generation_batch)):
        try:
            _try_pass(model, size, work.prompt_tokens + work.longest)
        except torch.OutOfMemoryError:
            break
        fitting = size
    model.zero_grad()
    torch.cuda.empty_cache()
    return fitting


def _try_pass(model, size: int, length: int) -> None:
    """Run a forward and a backward pass. The gradients stay allocated, as they do between micro-batches."""
    moments_and_reserve = torch.empty(2 * _weight_bytes(model) + RESERVE_BYTES, dtype=torch.uint8, device="cuda")
    tokens = torch.ones(size, length, dtype=torch.long, device="cuda")
    mask = torch.ones_like(tokens)
    mask[:, -1] = 0  # padding makes attention take the kernel that it takes in training
    with torch.autocast("cuda", torch.bfloat16):
        hidden = model.base_model(input_ids=tokens, attention_mask=mask, use_cache=False).last_hidden_state
    hidden.sum().backward()
    del moments_and_reserve


def _batch_settings(model, work: Work, device: str) -> dict:
    samples = work.prompts * work.samples
    generation_batch = samples
    micro_batch = work.samples
    checkpointing = False
    if device == "cuda":
        generation_batch = _largest_generation_batch(model, work)
        micro_batch = _largest_micro_batch(model, work, generation_batch)
        if micro_batch is None:
            checkpointing = True
            model.gradient_checkpointing_enable()
            micro_batch = _largest_micro_batch(model, work, generation_batch) or 1
    return {
        "generation_batch_size": generation_batch,
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": samples // micro_batch,
        "gradient_checkpointing": checkpointing,
    }


class ForcedLengthTrainer(GRPOTrainer):
    """A trainer that ends each completion at its drawn length, in both of TRL's generation modes, and times them."""

    def force_lengths(self, work: Work, device: str) -> None:
        self.work = work
        self.sampling_seconds = 0.0
        self.tokens_generated = 0
        self.tokens_streamed = 0
        self._device = device
        self._lengths = work.lengths_by_first_token(work.steps)
        self._patch_generate()
        self._patch_continuous_batching()

    def _generate_single_turn(self, prompt_ids, *arguments, **options):
        self._request_lengths = {}
        self._requests_seen = Counter()
        if self.state.global_step + 1 == WARM_UP_STEPS:
            return self._made_up_completions(prompt_ids), None, None
        started = synchronized_time(self._device)
        result = super()._generate_single_turn(prompt_ids, *arguments, **options)
        self.sampling_seconds += synchronized_time(self._device) - started
        self.tokens_generated += sum(map(len, result[0]))
        return result

    def _next_length(self, first_token: int) -> int:
        """Return the length of the next sample of the prompt that opens with this token."""
        self._requests_seen[first_token] += 1
        return self._lengths[first_token][self._requests_seen[first_token] - 1]

    def _made_up_completions(self, prompt_ids) -> list[list[int]]:
        """Return random completions with the timed step's lengths, so that warm-up covers all the learner's shapes."""
        rng = random.Random(2)
        lengths = [self._next_length(prompt[0] + self.work.prompts) for prompt in prompt_ids]
        return [[*self.work.random_tokens(length - 1, rng), END_OF_TEXT] for length in lengths]

    def _patch_generate(self) -> None:
        generate = self.model.generate

        def generate_forced(input_ids, **options):
            first_tokens = input_ids[:, -self.work.prompt_tokens].tolist()
            lengths = torch.tensor([self._next_length(token) for token in first_tokens], device=input_ids.device)
            last_columns = input_ids.shape[1] + lengths - 1

            def end_at_length(tokens, scores):
                scores[:, END_OF_TEXT] = torch.where(last_columns == tokens.shape[1], 1e4, -math.inf)
                return scores

            with sdpa_kernel(DECODE_BACKENDS):
                return generate(input_ids=input_ids, logits_processor=LogitsProcessorList([end_at_length]), **options)

        self.model.generate = generate_forced

    def _patch_continuous_batching(self) -> None:
        update = RequestState.update_and_check_completion

        def update_forced(request, token, logprob):
            if request.request_id not in self._request_lengths:
                self._request_lengths[request.request_id] = self._next_length(request.initial_tokens[0])
            # After a preemption, the initial tokens include those that were generated before it.
            position = len(request.initial_tokens) + len(request.generated_tokens) - self.work.prompt_tokens + 1
            self.tokens_streamed += 1
            return update(request, forced_token(token, position, self._request_lengths[request.request_id]), logprob)

        RequestState.update_and_check_completion = update_forced


class StepRecorder(TrainerCallback):
    def __init__(self, part, trainer: ForcedLengthTrainer, settings: dict, seconds_to_beat: float | None) -> None:
        self._part = part
        self._trainer = trainer
        self._settings = settings
        self._seconds_to_beat = seconds_to_beat
        self._timed_step_ended = threading.Event()

    def on_step_begin(self, args, state, control, **_):
        self._trainer.sampling_seconds = 0.0
        self._trainer.tokens_generated = 0
        self._trainer.tokens_streamed = 0
        self._started = synchronized_time(self._part.device)
        if self._seconds_to_beat and state.global_step == WARM_UP_STEPS:
            threading.Thread(target=self._give_up_if_slower, daemon=True).start()

    def on_step_end(self, args, state, control, **_):
        seconds = synchronized_time(self._part.device) - self._started
        step = state.global_step
        trainer = self._trainer
        if step != WARM_UP_STEPS:
            trainer.work.check_tokens(step, trainer.tokens_generated)
        if step > WARM_UP_STEPS:
            self._timed_step_ended.set()
        self._part.record(
            "warm-up" if step <= WARM_UP_STEPS else "step",
            step=step,
            seconds=seconds,
            sampling_seconds=trainer.sampling_seconds,
            learning_seconds=seconds - trainer.sampling_seconds,
            tokens=trainer.tokens_generated,
            **peak_memory(self._part.device),
            settings=self._settings,
            work=vars(trainer.work),
        )

    def _give_up_if_slower(self) -> None:
        """End the process once continuous batching can't be the faster mode, even at its best speed so far."""
        work = self._trainer.work
        best_tokens_per_s = 0.0
        before = 0
        while not self._timed_step_ended.wait(PROGRESS_WINDOW_SECONDS):
            streamed = self._trainer.tokens_streamed
            best_tokens_per_s = max(best_tokens_per_s, (streamed - before) / PROGRESS_WINDOW_SECONDS)
            seconds = time.perf_counter() - self._started
            # The first window with tokens also holds the set-up and the prefill, so it is too early to judge.
            if before:
                seconds += (work.tokens(work.steps) - streamed) / best_tokens_per_s
            if seconds > self._seconds_to_beat:
                self._part.record("slower", projected_seconds=seconds, seconds_to_beat=self._seconds_to_beat)
                os._exit(0)  # the generation thread can't be interrupted
            before = streamed


def reward(completions, **_) -> list[float]:
    return [text_hash(completion) for completion in completions]


def measure(part, work: dict, continuous_batching: bool, seconds_to_beat: float | None = None) -> None:
    work = Work(**work)
    model, tokenizer = work.build_model(part.device, torch.bfloat16)
    settings = _batch_settings(model, work, part.device)
    settings["use_transformers_continuous_batching"] = continuous_batching
    if part.rehearsal:
        # By default, the cache takes half of the machine's memory.
        settings["transformers_continuous_batching_config"] = {"max_memory_percent": 0.01, "max_batch_tokens": 64}
    with tempfile.TemporaryDirectory() as output:
        arguments = GRPOConfig(
            output_dir=output,
            use_cpu=part.device == "cpu",
            bf16=True,
            num_generations=work.samples,
            max_completion_length=work.longest,
            max_steps=work.steps,
            lr_scheduler_type="constant",
            shuffle_dataset=False,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            pad_to_multiple_of=PAD_TO,
            **settings,
        )
        trainer = ForcedLengthTrainer(
            model=model,
            processing_class=tokenizer,
            reward_funcs=reward,
            args=arguments,
            train_dataset=Dataset.from_list(work.rows(work.steps)),
        )
        trainer.force_lengths(work, part.device)
        trainer.add_callback(StepRecorder(part, trainer, settings | {"trl": version("trl")}, seconds_to_beat))
        if part.device == "cuda":
            torch.cuda.reset_peak_memory_stats()
        trainer.train()
