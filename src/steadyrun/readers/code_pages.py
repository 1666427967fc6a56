"""Telling one code page from another. Among look-alikes, Windows-1252 wins."""

import contextlib
import re
from collections import Counter

from steadyrun.readers.settings import codec

ASCII = bytes(range(128))

_LEAST_EVIDENCE = 24  # bytes beyond ASCII, without which only Windows-1252 is considered

# Rarer code pages are left out: they win short samples by chance.
_CANDIDATES = [
    *(f"cp{number}" for number in (*range(1250, 1258), 850, 866, 874, 932, 949)),
    *("iso8859_2", "iso8859_5", "koi8_r", "mac_roman", "euc_jp", "gb18030", "big5"),
]

# These read as believable letters in Windows-1252 too, but not as those of any one language.
_ALPHABETS = {
    "cp1252": ("àâæçéèêëîïôœùûü", "áàâãçéèêíïñóòôõúüºª", "àèéìíòóù", "åäöæøéüßšžõ", "áðéíóúýþæö"),
    "cp1250": ("ąćęłńóśźż", "áäčďéěíĺľňóôŕřšťúůýž", "čćđšž", "áéíóöőúüű", "ăâîşţ"),
    "cp1254": ("âçğıİîöşûü",),
}
_PUNCTUATION = "\xa0‘’‚“”„«»–—…•·°§©®€"

# What other scripts look like when read as Windows-1252.
_NOT_WESTERN = re.compile(
    r"[À-ÿ]{4,}"  # a word of accents alone
    rf"|[^\0-\x7f{_PUNCTUATION}]{{5,}}"
    r"|(?<=[a-z])[À-ÖØ-ÞŠŒŽŸ]"  # a capital within a word
    r"|(?<=[A-Za-z])[¡-¬¯-³µ¶¸-¿ƒ†‡ˆ‰‹›˜‚„×÷](?=[A-Za-zÀ-ÿ])"  # a sign within a word
)


def guess_code_page(sample: bytes) -> str | None:
    """The codec of text that is not UTF-8, or None if that is unclear."""
    beyond_ascii = sample.translate(None, ASCII)
    is_enough = len(beyond_ascii) >= _LEAST_EVIDENCE
    if is_enough:
        fits = {name: _fit(beyond_ascii, name) for name in _ALPHABETS}
        best = max(fits, key=fits.__getitem__)
        if fits[best] > max(0.95, fits["cp1252"] + 0.05):
            return best
    with contextlib.suppress(UnicodeError):
        odd = sum(map(len, _NOT_WESTERN.findall(sample.decode("cp1252"))))
        if odd <= len(beyond_ascii) / 10:
            return "cp1252"
    # Stretches of the text vote, so that one strange passage does not decide.
    lines = sample.splitlines(True)
    size = max(len(lines) // 5, 50)
    votes = Counter(_guess(b"".join(lines[at : at + size])) for at in range(0, len(lines), size))
    winner, count = votes.most_common(1)[0]
    return winner if count > votes.total() / 2 and (is_enough or winner == "cp1252") else None


def _guess(sample: bytes) -> str | None:
    from charset_normalizer import from_bytes

    match = from_bytes(sample, cp_isolation=_CANDIDATES, preemptive_behaviour=False).best()
    if match is None:
        return None
    return "cp1252" if "cp1252" in match.could_be_from_charset else codec(match.encoding)


def _fit(beyond_ascii: bytes, encoding: str) -> float:
    """The largest share of the letters that one language's alphabet holds."""
    counts = Counter(beyond_ascii.decode(encoding, "replace"))
    total = sum(count for char, count in counts.items() if char not in _PUNCTUATION)
    return max(
        sum(count for char, count in counts.items() if char in letters + letters.upper())
        for letters in _ALPHABETS[encoding]
    ) / max(total, 1)
