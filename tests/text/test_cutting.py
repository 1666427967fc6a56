import random

import pytest

from steadyrun.text import cutting
from tests.text.vocabularies import END, FAMILIES, prose, tokenizer_of

SIZE = 12_000
TEXTS = {
    "prose": prose(SIZE // 4),
    "markers": f"a{END}" * (SIZE // 14),
    "one letter": "a" * SIZE,
    "one word": "".join(random.Random(0).choices(["a", "ab", "the"], k=SIZE // 2)),
    "digits": "1234567" * (SIZE // 7),
    "japanese": "日本語" * (SIZE // 3),
    "emoji": "🙂=" * (SIZE // 2),
    "blanks": "".join(random.Random(0).choices(" \n", k=SIZE)) + "a",
}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("text", TEXTS.values(), ids=TEXTS)
def test_bounded_pieces_give_the_tokens_of_the_whole(monkeypatch, family, text):
    monkeypatch.setattr(cutting, "PIECE", 2501)
    tokenizer = tokenizer_of(family)
    pieces = cutting.cut((text[at : at + 777] for at in range(0, len(text), 777)), tokenizer)
    ids = [(p.encode(tokenizer) if isinstance(p, cutting.Cut) else p).tolist() for p in pieces]
    assert [token for piece in ids for token in piece] == tokenizer.encode(text)
    assert max(len(tokenizer.decode(piece)) for piece in ids) < 2800
