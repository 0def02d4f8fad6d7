"""Guesses what a misspelt word was meant to be."""

from collections.abc import Callable, Iterable
from difflib import get_close_matches

_LONGEST_WORD = 100  # bounds the time that a comparison takes


def nearest(word: str, choices: Iterable[str], cutoff: float = 0.6, fold: Callable[[str], str] = str) -> str | None:
    """Differences that `fold` removes cost nothing."""
    folded = {fold(choice): choice for choice in choices}
    return next((folded[match] for match in get_close_matches(fold(word[:_LONGEST_WORD]), folded, 1, cutoff)), None)


def did_you_mean(word: str, choices: Iterable[str], cutoff: float = 0.6, fold: Callable[[str], str] = str) -> str:
    """Empty if no choice is near."""
    return f"did you mean {guess}?" if (guess := nearest(word, choices, cutoff, fold)) else ""


def loosely(name: str) -> str:
    """Folds case, dashes and underscores."""
    return name.lower().replace("_", "").replace("-", "")
