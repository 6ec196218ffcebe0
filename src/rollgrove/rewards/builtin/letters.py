"""Find the option letter that a completion chooses, for the `choice` reward."""

import re

from rollgrove.rewards.builtin import latex

# LaTeX, Markdown and quotation marks, which are removed first.
_MARKUP = re.compile(r"""\\(?:text|math)\w*|\\[()\[\] ]|[{}*$"'`“”]""")
# Words that announce the answer, such as "the answer is" or "correct option:".
_STATEMENT = re.compile(
    r"<answer>|\b(?:answer|(?:correct|best|right) (?:option|choice)) ?(?:is\b ?:?|[:=])", re.IGNORECASE
)
# A letter of either case that is in brackets or stands alone, or a capital that is followed by punctuation or by
# "because". So "A dog" and "I think" don't begin with an option letter.
_LEADING_LETTER = re.compile(
    r"[(\[]?([a-zA-Z])[)\]]|([a-zA-Z])\.?(?= *(?:\n|<|$))|([A-Z])(?=[.:,](?!\w)| [-\u2013(]| (?:because|since|as)\b)"
)
# The rest of a sentence such as "(A) is incorrect".
_REJECTED = re.compile(r"[^\n]{0,60}?\bis (?:incorrect|wrong|not (?:the )?(?:correct|right|answer))")
# These limits keep the search short in a completion that repeats itself.
_CHARACTERS_TO_SEARCH = 1000
_STATEMENTS_TO_SEARCH = 100


def chosen_letter(completion: str, letters: str) -> str | None:
    """Return the chosen one of `letters`, or None.

    If the completion has a box, only that counts. Otherwise the letter is taken from the last statement such as "the
    answer is B", or else from the start of the completion.
    """
    if latex.has_box(completion):
        return leading_letter((latex.last_boxed(completion) or "")[:_CHARACTERS_TO_SEARCH], letters)
    text = _MARKUP.sub("", completion)
    starts = [0, *(statement.end() for statement in _STATEMENT.finditer(text))]
    for start in reversed(starts[-_STATEMENTS_TO_SEARCH:]):
        letter = leading_letter(text[start : start + _CHARACTERS_TO_SEARCH], letters)
        if letter:
            return letter
    return None


def leading_letter(text: str, letters: str) -> str | None:
    """Return the option letter that `text` begins with, unless the text rejects it or goes on to list other options."""
    text = re.sub(r"^\s*(?i:option |choice )?", "", _MARKUP.sub("", text))
    match = _LEADING_LETTER.match(text)
    if not match:
        return None
    letter = match[match.lastindex or 0].upper()
    if letter not in letters:
        return None

    rest = text[match.end() :]
    others = f"[{letters.replace(letter, '')}]"
    lists_other_options = (
        rf"\W*(?:,|\band\b|\bor\b) ?\(?{others}(?:[).,]| (?:or|and)\b|\s*$)"  # A, B
        rf"|[^\n]*\bor \(?{others}[).]|[^\n]* \(?{others}\) .* \(?{others}\) | ?\({others}\)"  # A) cat or B) dog
        rf"|[^\n]*\n ?\(?{others}[).:] "  # the next line of a list
    )
    first_sentence = rest.lstrip(". ").partition(". ")[0]
    # In "B. A is wrong", the rejection is about another option.
    is_rejected = _REJECTED.match(first_sentence) and not re.match(rf"\W*{others}\b", rest)
    if is_rejected or re.match(lists_other_options, rest):
        return None
    return letter
