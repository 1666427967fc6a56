"""Exact match and F1, as SQuAD defines them (Rajpurkar et al. 2016 and 2018)."""

import re
import string
from collections import Counter
from collections.abc import Sequence
from statistics import fmean

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLES = re.compile(r"\b(a|an|the)\b")


def squad_scores(answers: Sequence[str], references: Sequence[Sequence[str]]) -> dict[str, float]:
    """Percentages over all questions. An empty answer is right only where there is no reference."""
    pairs = [_score(answer, right) for answer, right in zip(answers, references, strict=True)]
    return {
        "exact_match": 100 * fmean(exact for exact, _ in pairs),
        "f1": 100 * fmean(f1 for _, f1 in pairs),
    }


def _score(answer: str, references: Sequence[str]) -> tuple[float, float]:
    if not answer or not references:
        is_right = not answer and not references
        return is_right, is_right
    given, wanted = _words(answer), [_words(reference) for reference in references]
    return given in wanted, max(_f1(given, words) for words in wanted)


def _words(text: str) -> list[str]:
    return _ARTICLES.sub(" ", text.lower().translate(_NO_PUNCTUATION)).split()


def _f1(given: list[str], wanted: list[str]) -> float:
    shared = (Counter(given) & Counter(wanted)).total()
    return 2 * shared / (len(given) + len(wanted)) if shared else 0.0
