"""What is known about reasoning-gym's graders from their source: which run no code, and which pay for wrong answers.

To support a new release, read its `score_answer` methods and what they call, and then change `AUDITED_VERSION`.
"""

import functools
import importlib.metadata
import re
from collections.abc import Callable
from fractions import Fraction

from rollgrove.types import Row

AUDITED_VERSION = "0.1.25"

# The tasks that are missing here pass text to `eval`, directly or through SymPy's `parse_expr`. For bitwise_arithmetic
# and number_sorting that text is the row's, which may come from anyone's file. For the other nine it is the model's.
_TASKS_THAT_RUN_NO_CODE = """
    ab acre advanced_geometry aiw arc_1d arc_agi base_conversion basic_arithmetic bf binary_alternation boxnet
    caesar_cipher calendar_arithmetic chain_sum circuit_logic codeio coin_flip color_cube_rotation
    complex_arithmetic count_bits count_primes course_schedule cryptarithm decimal_arithmetic decimal_chain_sum dice
    emoji_mystery family_relationships figlet_font fraction_simplification futoshiki game_of_life
    game_of_life_halting gcd graph_color group_anagrams gsm_symbolic isomorphic_strings jugs kakurasu knight_swap
    knights_knaves largest_island lcm leg_counting letter_counting letter_jumble list_functions mahjong_puzzle
    manipulate_matrix maze mini_sudoku modulo_grid needle_haystack number_filtering number_format number_sequence
    palindrome_generation palindrome_partitioning path_star polynomial_equations pool_matrix power_function
    prime_factorization products propositional_logic quantum_lock ransom_note rearc rectangle_count rotate_matrix
    rotten_oranges rubiks_cube rush_hour self_reference sentence_reordering shortest_path simple_equations
    simple_geometry sokoban spell_backward string_manipulation string_splitting string_synthesis sudoku survo
    syllogism time_intervals tower_of_hanoi tsumego word_ladder word_sequence_reversal word_sorting zebra_puzzles
"""
SAFE_TASKS = frozenset(_TASKS_THAT_RUN_NO_CODE.split())

_COIN_FLIP_TOLERANCE = 1e-4  # the grader's own


@functools.cache
def _installed_version() -> str:
    return importlib.metadata.version("reasoning-gym")  # its `__version__` is out of date


def is_safe(task: str) -> bool:
    """Return whether a task's grader is known to run no code. In another release of the library, none is."""
    return task in SAFE_TASKS and _installed_version() == AUDITED_VERSION


def _equals_gold(answer: str, entry: Row) -> bool:
    return bool(answer.lower() == entry["answer"].lower())


def _has_no_nan(answer: str, _entry: Row) -> bool:
    return "nan" not in answer.lower().replace(" ", "")


def _uses_the_given_numbers(answer: str, entry: Row) -> bool:
    return sorted(map(int, re.findall(r"\d+", answer))) == sorted(entry["metadata"]["numbers"])


def _is_near_gold(answer: str, entry: Row) -> bool:
    return abs(Fraction(answer.replace(",", "")) - Fraction(entry["answer"])) <= _COIN_FLIP_TOLERANCE


FULL_SCORE_CHECKS: dict[str, Callable[[str, Row], bool]] = {
    "coin_flip": _is_near_gold,  # any start of the gold answer scores 1, such as "0"
    "complex_arithmetic": _has_no_nan,  # "nan" scores 1
    "game_of_life_halting": _equals_gold,  # any text scores 1
    "number_sorting": _has_no_nan,  # a list of "nan" scores 1
    "puzzle24": _uses_the_given_numbers,  # "6*4*1*1" scores 1
    "spell_backward": _equals_gold,  # the gold answer with more text after it can score 1, by rounding
}
"""A further condition for a score of 1, for the graders that give it to wrong answers. A policy would learn those."""
