"""Episodes of an agent, built by hand, whose conversations have several branches."""

import random
from dataclasses import replace

from rollgrove.types import Episode, Group, Prompt, Score, Trajectory
from support.algorithms import uneven_batch
from support.models import TOKENS, tiny_model
from support.reference import logprobs


def branch(prompt, tokens, loss_mask, opening="hi", replies=("ok",), version=0):
    """Return one branch. Its turns alternate between the assistant and the user."""
    turns = [{"role": "user" if index % 2 else "assistant", "content": text} for index, text in enumerate(replies)]
    episode = Episode(list(prompt), turns, messages_after_reset=[{"role": "user", "content": opening}])
    size = len(tokens)
    text = replies[-1] if replies else ""
    return Trajectory(list(tokens), [-0.5] * size, list(map(bool, loss_mask)), [version] * size, text, "stop", episode)


def episode_of(*branches, text=None, **details):
    *forks, last = branches
    episode = replace(last.episode, forks=forks, by_agent=True, **details)
    return replace(last, episode=episode, text=last.text if text is None else text)


def penalized(reward, text="ok"):
    return episode_of(branch([4], [5], [1]), text=text, exception_reward=reward)


def failed():
    """Return the episode of an agent that has raised before its first request."""
    episode = Episode([], error="The agent failed: ValueError: no key", by_agent=True, num_turns=0)
    return Trajectory(finish_reason="error", episode=episode)


def agent_group(opening="hi"):
    """Return a forked episode with 7 sampled tokens in 5 replies, a plain one, a penalized one and a failed one."""
    forked = episode_of(
        branch([4, 5], [6, 7, 8, 9], [1, 1, 0, 1], opening, ["long story", "go on", "a summary"]),
        branch([10], [11, 12, 13, 14], [0, 0, 0, 1], "in short", ["one", "again", "first try"]),
        branch([10], [11, 12, 13, 15], [1, 1, 0, 1], "in short", ["one", "again", "second try"]),
        text="it is 42",
        num_turns=5,
    )
    trajectories = [forked, episode_of(branch([4, 5], [6, 7], [1, 1], opening)), penalized(-1.0), failed()]
    scores = [Score(1.0), Score(0.0), Score(-1.0, is_penalty=True), Score(None, error=failed().episode.error)]
    prompt = Prompt(0, [3, 4], "question", "42", {}, [{"role": "user", "content": "question"}], "train")
    return Group(prompt, trajectories, scores)


def forked_groups():
    """Return groups with retries, summaries and sub-agents. Their log-probs are near tiny_model's."""
    rng = random.Random(0)
    model = tiny_model()

    def tokens(length):
        return [rng.randrange(len(TOKENS)) for _ in range(length)]

    def sampled(prompt, completion, loss_mask):
        (exact,) = logprobs(model, [(prompt, completion)])
        noisy = [logprob + rng.gauss(0, 0.3) for logprob in exact.tolist()]
        return replace(branch(prompt, completion, loss_mask), logprobs=noisy)

    prompt = tokens(9)
    shared = tokens(6)
    retried = episode_of(
        sampled(prompt, shared + tokens(3), [0] * 6 + [1] * 3),
        sampled(prompt, shared + tokens(5), [1] * 4 + [0] * 2 + [1] * 5),
    )
    with_sub_agents = episode_of(*(sampled(tokens(8), tokens(size), [1] * size) for size in (12, 1, 7, 10)))
    summarized = episode_of(sampled(prompt, tokens(7), [1, 1, 0, 0, 1, 1, 1]), sampled(tokens(4), tokens(2), [1, 1]))
    plain = episode_of(sampled(prompt, tokens(5), [1] * 5))
    row = Prompt(0, [3], "", None, {})
    return [
        Group(row, [retried, with_sub_agents, failed(), plain], [Score(1.0), Score(0.2), Score(None), Score(0.0)]),
        Group(row, [summarized, plain], [Score(0.0), Score(1.0)]),
        Group(row, [retried, plain], [Score(0.5), Score(0.5)]),
    ]


def uneven_batch_in_branches():
    """Return `uneven_batch()` with each completion cut into branches of 4 trained tokens, in unchanged contexts."""
    groups = uneven_batch()
    for group in groups:
        for index, whole in enumerate(group.trajectories):
            branches = []
            for start in range(0, len(whole.tokens), 4):
                tokens = whole.tokens[: start + 4]
                part = branch(group.prompt.tokens, tokens, [position >= start for position in range(len(tokens))])
                branches.append(replace(part, logprobs=whole.logprobs[: start + 4]))
            group.trajectories[index] = replace(episode_of(*branches), finish_reason=whole.finish_reason)
    return groups
