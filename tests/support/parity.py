"""Log-probs from our policy and from the plain implementation, in a form that can be compared."""

import numpy as np

from rollgrove.model.policy import TargetSequence
from support import reference


def score_for(family):
    # With LongRoPE, one pass over a whole sequence is not what the model computed while it generated.
    return reference.stepwise_logprobs if family == "longrope" else reference.logprobs


def pairs_of(groups):
    return [(group.prompt.tokens, completion.tokens) for group in groups for completion in group.trajectories]


def policy_logprobs(policy, pairs, temperature):
    sequences = [TargetSequence(np.array([*p, *r]), np.arange(len(p), len(p) + len(r))) for p, r in pairs]
    return policy.logprobs(sequences, temperature)
