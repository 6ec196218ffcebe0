"""The letter that a reply to a multiple-choice question chooses."""

import re

from rollgrove.rewards.builtin import latex

_MARKUP = re.compile(r"""\\(?:text|math)\w*|\\[()\[\] ]|[{}*$"'`“”]""")
_STATEMENT = re.compile(
    r"<answer>|\b(?:answer|(?:correct|best|right) (?:option|choice)) ?(?:is\b ?:?|[:=])", re.IGNORECASE
)
# In brackets or alone, in either case; or a capital that a mark sets apart. "A dog" and "I think" have none.
_OPENING = re.compile(
    r"[(\[]?([a-zA-Z])[)\]]|([a-zA-Z])\.?(?= *(?:\n|<|$))|([A-Z])(?=[.:,](?!\w)| [-\u2013(]| (?:because|since|as)\b)"
)
_REJECTED = re.compile(r"[^\n]{0,60}?\bis (?:incorrect|wrong|not (?:the )?(?:correct|right|answer))")


def chosen_letter(completion: str, letters: str) -> str | None:
    """Boxed, or else in the last statement of the answer that has one, or else opening the reply."""
    if latex.has_box(completion):
        return opening_letter(latex.last_boxed(completion) or "", letters)
    plain = _MARKUP.sub("", completion)
    starts = [0, *(statement.end() for statement in _STATEMENT.finditer(plain))]
    return next(filter(None, (opening_letter(plain[at : at + 1000], letters) for at in reversed(starts))), None)


def opening_letter(text: str, letters: str) -> str | None:
    """Unless it is rejected, or only the first of several."""
    text = re.sub(r"^\s*(?i:option |choice )?", "", _MARKUP.sub("", text))
    if not (found := _OPENING.match(text)) or (letter := found[found.lastindex or 0].upper()) not in letters:
        return None
    rest, others = text[found.end() :], f"[{letters.replace(letter, '')}]"
    several = (
        rf"\W*(?:,|\band\b|\bor\b) ?\(?{others}(?:[).,]| (?:or|and)\b|\s*$)"  # A, B
        rf"|[^\n]*\bor \(?{others}[).]|[^\n]* \(?{others}\) .* \(?{others}\) | ?\({others}\)"  # A) cat or B) dog
        rf"|[^\n]*\n ?\(?{others}[).:] "  # the next line of a list
    )
    rejected = _REJECTED.match(rest.lstrip(". ").partition(". ")[0]) and not re.match(rf"\W*{others}\b", rest)
    return None if rejected or re.match(several, rest) else letter
