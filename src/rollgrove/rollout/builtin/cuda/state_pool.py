"""The allocator of a hybrid model's recurrent states. It uses no tensors. A slot is the place of one state.

Each running sequence has a slot. The other slots hold snapshots: the states after some full pages of earlier prefills.
A state can't be rewound, so a sequence can use cached pages only up to a snapshot.
"""

from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from rollgrove.model.cuda.inputs import PAGE_TOKENS, ZERO_STATE_SLOT


class PrefillStates(NamedTuple):
    """The slots that one prefill reads and writes."""

    initial: int
    """The state from which it starts."""
    own: int
    """The slot of its sequence, which gets the state after the last token."""
    snapshots: dict[int, int]
    """The slots that get the states after these numbers of tokens."""


class StatePool:
    """The slots 1 to `size`. There must be more of them than running sequences, so that one can hold a snapshot.

    A snapshot can be evicted while a prefill that reads or writes it is still to run. That is safe, since its slot then
    goes to a later prefill, and prefills act as if they ran in order.
    """

    def __init__(self, size: int) -> None:
        self._empty = list(range(size, ZERO_STATE_SLOT, -1))
        self._snapshots: OrderedDict[bytes, int] = OrderedDict()
        """The slot of each snapshot, by the hash of its last page, with the least recently used first."""

    def resumable_pages(self, hashes: Sequence[bytes]) -> int:
        """Return how many of the pages with these hashes are covered by their last snapshot."""
        return next((count for count in range(len(hashes), 0, -1) if hashes[count - 1] in self._snapshots), 0)

    def admit(self, hashes: Sequence[bytes], reused_pages: int, cached_pages: int) -> PrefillStates:
        """Assign the slots of a sequence that starts after `reused_pages` of the pages with these hashes.

        It leaves a snapshot after its last page, for the rest of its group and for its episode's next turn. It leaves
        another after `cached_pages`, where it parts from an earlier sequence: at the end of a system prompt, say.
        """
        initial = ZERO_STATE_SLOT
        if reused_pages:
            self._snapshots.move_to_end(hashes[reused_pages - 1])
            initial = self._snapshots[hashes[reused_pages - 1]]
        own = self._allocate()
        snapshots = {}
        for count in sorted({cached_pages, len(hashes)}):
            page_hash = hashes[count - 1] if count > reused_pages else None
            if page_hash is not None:
                # The snapshot can exist already, if its pages were evicted.
                slot = self._snapshots.pop(page_hash, None) or self._allocate()
                self._snapshots[page_hash] = slot
                snapshots[count * PAGE_TOKENS] = slot
        return PrefillStates(initial, own, snapshots)

    def release(self, slot: int) -> None:
        self._empty.append(slot)

    def clear_snapshots(self) -> None:
        self._empty += self._snapshots.values()
        self._snapshots.clear()

    def _allocate(self) -> int:
        if self._empty:
            return self._empty.pop()
        _, slot = self._snapshots.popitem(last=False)
        return slot
