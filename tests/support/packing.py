"""Hypothesis strategies for token sequences that share prefixes."""

import numpy as np
from hypothesis import strategies as st

# Few distinct tokens make for many shared prefixes; one above 255 checks the sorting by bytes.
sequences = st.lists(
    st.lists(st.sampled_from([0, 1, 256]), min_size=1, max_size=12).map(np.array), min_size=1, max_size=14
)


def prefixes(some):
    return {tuple(sequence[:length]) for sequence in some for length in range(1, len(sequence) + 1)}
