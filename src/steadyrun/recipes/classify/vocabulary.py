"""The LSTM's words, and how often each was seen."""

import json
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Self

from tokenizers.normalizers import BertNormalizer
from tokenizers.pre_tokenizers import BertPreTokenizer

from steadyrun.errors import BadInput

FILE = "vocabulary.json"
_UNKNOWN = "<unknown>"  # id 0; no text is split into this word

_normalizer = BertNormalizer(lowercase=True, strip_accents=False)
_splitter = BertPreTokenizer()


def split_words(text: str) -> list[str]:
    """Lower-case words. Each punctuation mark and each Chinese character is a word too."""
    text = _normalizer.normalize_str(unicodedata.normalize("NFC", text))
    return [word for word, _ in _splitter.pre_tokenize_str(text)]


class Vocabulary:
    def __init__(self, counts: Mapping[str, int] | None = None) -> None:
        self.counts = dict(counts or {_UNKNOWN: 0})
        self._ids = {word: index for index, word in enumerate(self.counts)}

    @classmethod
    def from_assets(cls, assets: Mapping[str, bytes]) -> Self:
        try:
            return cls(json.loads(assets[FILE]))
        except (KeyError, TypeError, ValueError):
            raise BadInput(f"The model's {FILE} is missing or damaged. Export it again.") from None

    def assets(self) -> dict[str, bytes]:
        return {FILE: json.dumps(self.counts, indent=0).encode()}

    def extended(self, texts: Iterable[str], most: int) -> Self:
        """With the words of `texts` counted in. Known words keep their ids, and so their rows."""
        counts = Counter(self.counts)
        for word, count in Counter(w for text in texts for w in split_words(text)).most_common():
            counts[word if word in counts or len(counts) <= most else _UNKNOWN] += count
        return type(self)(counts)

    def encode(self, text: str) -> list[int]:
        """An empty text is one unknown word, so that every text gets a prediction."""
        return [self._ids.get(word, 0) for word in split_words(text)] or [0]
