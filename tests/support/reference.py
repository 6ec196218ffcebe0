"""GRPO the plain way, to test the fast paths against: padded batches, full logits, nothing shared or skipped.

It uses none of rollgrove's code.
"""

import copy

import torch


def logprobs(model, pairs, temperature=1.0):
    """Return the log-probs of the completion's tokens, for each (prompt, completion)."""
    sequences = [torch.tensor([*prompt, *completion], device=model.device) for prompt, completion in pairs]
    ids = torch.nn.utils.rnn.pad_sequence(sequences, batch_first=True)
    mask = torch.nn.utils.rnn.pad_sequence([torch.ones_like(sequence) for sequence in sequences], batch_first=True)
    logits = model(input_ids=ids, attention_mask=mask, use_cache=False).logits[:, :-1].float()
    chosen = (logits / temperature).log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0]
    return [row[len(prompt) - 1 :][: len(completion)] for row, (prompt, completion) in zip(chosen, pairs, strict=True)]


def stepwise_logprobs(model, pairs, temperature=1.0):
    """The same by definition: a forward pass for every token, over just what came before it."""

    def one(context, token):
        logits = model(input_ids=torch.tensor([context]), use_cache=False).logits[0, -1]
        return (logits / temperature).log_softmax(-1)[token]

    return [
        torch.stack([one([*prompt, *completion[:at]], token) for at, token in enumerate(completion)])
        for prompt, completion in pairs
    ]


class PlainTrainer:
    def __init__(
        self,
        model,
        *,
        temperature=1.0,
        kl_coef=0.0,
        clip=(0.2, 0.2),
        max_norm=1.0,
        score=logprobs,
        weigh=None,
        by_sequence=False,
        **adamw,
    ):
        """`weigh` takes a sample's ratios of old to sampler's probabilities, and gives its tokens' weights.

        `by_sequence` is GSPO: one ratio for each sample, and the same weight in the loss. An episode is one sample.
        """
        self.by_sequence = by_sequence
        self.weigh = weigh
        self.model, self.start = copy.deepcopy(model), copy.deepcopy(model)
        self.temperature, self.kl_coef, self.clip, self.max_norm = temperature, kl_coef, clip, max_norm
        self.score = score
        self.optimizer = torch.optim.AdamW(self.model.parameters(), **({"weight_decay": 0.0} | adamw))
        self.gradients = []

    def step(self, updates, lr):
        """`updates` are lists of groups. Each update's gradient, before clipping, is added to `self.gradients`."""
        updates = [[sample for group in groups for sample in _samples(group)] for groups in updates]
        with torch.no_grad():
            old = [self._logprobs(self.model, samples) for samples in updates]
            start = [self._logprobs(self.start, samples) for samples in updates]
        for samples, old_logprobs, start_logprobs in zip(updates, old, start, strict=True):
            new = self._logprobs(self.model, samples)
            advantages = torch.cat([torch.full((sum(mask),), advantage) for *_, mask, advantage in samples]).to(new)
            lengths = [sum(mask) for *_, mask, _ in samples]
            ratio = (new - old_logprobs).exp()
            if self.by_sequence:
                ratio = torch.cat([row.mean().exp().expand_as(row) for row in (new - old_logprobs).split(lengths)])
            losses = -torch.min(ratio * advantages, ratio.clamp(1 - self.clip[0], 1 + self.clip[1]) * advantages)
            if self.weigh:
                rows = old_logprobs.split(lengths)
                losses = losses * torch.cat(
                    [
                        self.weigh((row - torch.tensor(s[1])[torch.tensor(s[2])]).exp())
                        for row, s in zip(rows, samples, strict=True)
                    ]
                )
            kl = (start_logprobs - new).exp() - (start_logprobs - new) - 1
            self.optimizer.zero_grad()
            losses = losses + self.kl_coef * kl
            if self.by_sequence:
                losses = torch.stack([row.mean() for row in losses.split(lengths)])
            losses.mean().backward()
            self.gradients.append(flat_gradient(self.model))
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.max_norm)
            self.optimizer.param_groups[0]["lr"] = lr
            self.optimizer.step()

    def _logprobs(self, model, samples):
        rows = self.score(model, [pair for pairs, *_ in samples for pair in pairs], self.temperature)
        return torch.cat(rows)[torch.tensor([is_trained for *_, mask, _ in samples for is_trained in mask])]


def _samples(group):
    """Yield each sample's (prompt, completion) of all branches, their sampler log-probs and mask, and the advantage."""
    scored = [(completion, r) for completion, r in zip(group.trajectories, group.rewards, strict=True) if r is not None]
    rewards = torch.tensor([reward for _, reward in scored], dtype=torch.float64)
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6) if len(scored) > 1 else rewards * 0
    for (completion, _), advantage in zip(scored, advantages.tolist(), strict=True):
        branches = [*completion.episode.forks, completion] if completion.episode else [completion]
        pairs = [(each.episode.prompt if each.episode else group.prompt.tokens, each.tokens) for each in branches]
        sampler_logprobs = [logprob for each in branches for logprob in each.logprobs]
        yield pairs, sampler_logprobs, [is_trained for each in branches for is_trained in each.loss_mask], advantage


def flat_gradient(model):
    return torch.cat([(torch.zeros_like(w) if w.grad is None else w.grad).flatten() for w in model.parameters()])


def flat_weights(model):
    return torch.cat([weight.detach().flatten() for weight in model.parameters()])


def relative_error(actual, expected):
    assert expected.norm() > 0
    return float((actual - expected).norm() / expected.norm())
