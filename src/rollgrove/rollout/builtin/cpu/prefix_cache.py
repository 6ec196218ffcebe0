"""The CPU engine's prefix cache, which keeps the KV of episodes' prompts and turns for the requests that follow.

It is a radix tree, as in SGLang: a prefix that several sequences share, such as a system prompt or the history before a
fork, is stored once. A lookup takes one step for each node on its path, however many episodes are cached.

A hybrid model's recurrent state can't be rewound, so such a model can continue only from a node that has a snapshot: a
copy of the state after the node's last token.

Losing KV costs one more prefill, and changes nothing else.
"""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from rollgrove.model.attention.prefix_tree import Indices
from rollgrove.model.recurrent.interface import State
from rollgrove.rollout.builtin.cpu.kv_cache import SequenceKV


@dataclass(eq=False)
class _Node:
    """Consecutive tokens that follow those of the node's ancestors, with their KV."""

    tokens: Indices
    kv: SequenceKV
    children: dict[int, "_Node"] = field(default_factory=dict)
    """The nodes that continue this one, by their first token."""


class ResumePoint(NamedTuple):
    """The longest cached prefix from which a hybrid model can continue."""

    length: int
    pieces: list[SequenceKV]
    state: State | None
    """The snapshot after the prefix, or None if the prefix is empty."""
    matched_length: int
    """The length of the longest prefix that has KV, with or without a snapshot."""


class PrefixCache:
    """The KV of at most `max_tokens` tokens, and `max_snapshots` snapshots. The least recently used go first."""

    def __init__(self, max_tokens: int, max_snapshots: int = 0) -> None:
        self.num_tokens = 0
        self._max_tokens = max_tokens
        self._max_snapshots = max_snapshots
        self._snapshots: OrderedDict[_Node, State] = OrderedDict()
        """They have their own eviction order, since an episode needs all of its KV, but only its last snapshots."""
        self._root = _Node(np.empty(0, np.int64), [])
        self._parents: OrderedDict[_Node, _Node] = OrderedDict()
        """The parent of each node, in eviction order. A node comes before its parent, so the first is a leaf.

        Nodes don't refer to their parents, since a reference cycle would keep a dropped cache's tensors alive.
        """

    def get(self, tokens: Indices) -> tuple[int, list[SequenceKV]]:
        """Return the length of the longest cached prefix of `tokens`, and its KV in consecutive pieces."""
        length, path = self._match(tokens)
        self._mark_used(path)
        return length, [node.kv for node in path]

    def get_with_snapshot(self, tokens: Indices) -> ResumePoint:
        matched_length, path = self._match(tokens)
        self._mark_used(path)
        while path and path[-1] not in self._snapshots:
            path.pop()
        if not path:
            return ResumePoint(0, [], None, matched_length)
        self._snapshots.move_to_end(path[-1])
        length = sum(len(node.tokens) for node in path)
        return ResumePoint(length, [node.kv for node in path], self._snapshots[path[-1]], matched_length)

    def put_snapshot(self, tokens: Indices, state: State) -> None:
        """Keep the state after `tokens`, if their KV is cached. The caller must not change it afterwards."""
        length, path = self._match(tokens)
        self._mark_used(path)
        if not path or length < len(tokens):
            return
        self._snapshots[path[-1]] = state
        self._snapshots.move_to_end(path[-1])
        if len(self._snapshots) > self._max_snapshots:
            self._snapshots.popitem(last=False)

    def put(self, tokens: Indices, read_kv: Callable[[int, int], SequenceKV]) -> None:
        """Add what is missing of `tokens`. `read_kv(start, stop)` returns a copy of the KV of `tokens[start:stop]`."""
        tokens = tokens[: self._max_tokens]
        length, path = self._match(tokens)
        self._mark_used(path)
        if length == len(tokens):
            return

        # The path is evicted last, and it fits together with the new tokens, so it stays.
        self.num_tokens += len(tokens) - length
        while self.num_tokens > self._max_tokens:
            self._evict_oldest()
        leaf = _Node(tokens[length:].copy(), read_kv(length, len(tokens)))
        self._attach(leaf, path[-1] if path else self._root)
        self._mark_used(path)

    def clear(self) -> None:
        self.num_tokens = 0
        self._root.children.clear()
        self._parents.clear()
        self._snapshots.clear()

    def _match(self, tokens: Indices) -> tuple[int, list[_Node]]:
        """Return the length of the longest cached prefix, and its nodes. A node that matches only in part is split."""
        path = []
        length = 0
        node = self._root
        while length < len(tokens) and int(tokens[length]) in node.children:
            node = node.children[int(tokens[length])]
            wanted = tokens[length : length + len(node.tokens)]
            differences = np.flatnonzero(node.tokens[: len(wanted)] != wanted)
            num_matching = int(differences[0]) if len(differences) else len(wanted)
            if num_matching < len(node.tokens):
                node = self._split(node, num_matching)
            path.append(node)
            length += num_matching
        return length, path

    def _split(self, node: _Node, length: int) -> _Node:
        """Move the first `length` tokens of `node` into a new parent, and return that."""
        head = _Node(node.tokens[:length], _copy_tokens(node.kv, slice(None, length)))
        node.tokens = node.tokens[length:]
        node.kv = _copy_tokens(node.kv, slice(length, None))
        self._attach(head, self._parents[node])
        self._attach(node, head)
        return head

    def _attach(self, node: _Node, parent: _Node) -> None:
        parent.children[int(node.tokens[0])] = node
        self._parents[node] = parent

    def _mark_used(self, path: list[_Node]) -> None:
        for node in reversed(path):
            self._parents.move_to_end(node)

    def _evict_oldest(self) -> None:
        leaf, parent = self._parents.popitem(last=False)
        del parent.children[int(leaf.tokens[0])]
        self._snapshots.pop(leaf, None)
        self.num_tokens -= len(leaf.tokens)


def _copy_tokens(kv: SequenceKV, tokens: slice) -> SequenceKV:
    """Return the KV of some tokens. It is a copy, since a view would keep the other tokens in memory too."""
    return [(keys[:, tokens].clone(), values[:, tokens].clone()) for keys, values in kv]
