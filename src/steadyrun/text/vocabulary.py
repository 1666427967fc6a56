"""What a tokenizer's files say, in the one form of tokenizer.json whichever files they were."""

import itertools
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import xxhash

from steadyrun.errors import BadInput

END_OF_TEXT = "<|endoftext|>"
UNKNOWN = "\ufffd"

_OPENAI = "ddd5b3d4a9e26af271afe558befcd40c"  # GPT-2's own vocabulary, known to suit tiktoken
_USUAL_ENDS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>")
_OPENAI_PAIR = ("encoder.json", "vocab.bpe")
_FILE_PAIRS = (("vocab.json", "merges.txt"), _OPENAI_PAIR)
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
_BPE_OPTIONS = ("dropout", "continuing_subword_prefix", "end_of_word_suffix", "byte_fallback")
_ADDED_OPTIONS = ("single_word", "lstrip", "rstrip")

# GPT-2's files spell a visible byte as itself, and the others in order from U+0100.
_INVISIBLE = (*range(0x21), *range(0x7F, 0xA1), 0xAD)
_TO_BYTES = {0x100 + place: byte for place, byte in enumerate(_INVISIBLE)}


@dataclass(frozen=True)
class Vocabulary:
    spec: dict[str, Any]  # the contents of tokenizer.json
    files: dict[str, bytes]

    @classmethod
    def read(cls, files: Mapping[str, bytes]) -> Self:
        files = dict(files)
        if "tokenizer.json" in files:
            spec = json.loads(files["tokenizer.json"])
        else:
            spec = _byte_level_spec(files)
            files["tokenizer.json"] = json.dumps(spec).encode()
        for name in _OPENAI_PAIR:
            files.pop(name, None)
        vocabulary = cls(spec | {"padding": None, "truncation": None}, files)
        if vocabulary.is_byte_level and END_OF_TEXT in vocabulary.added:
            ends = dict.fromkeys(("bos_token", "eos_token", "unk_token"), END_OF_TEXT)
            files.setdefault("tokenizer_config.json", _config("GPT2Tokenizer", ends))
        files.setdefault("tokenizer_config.json", _config("PreTrainedTokenizerFast", {}))
        return vocabulary

    @classmethod
    def of_characters(cls, characters: Iterable[str], *, with_end: bool) -> Self:
        whole = {char for char in characters if not "\ud800" <= char <= "\udfff"}
        ids = {char: token for token, char in enumerate([*sorted(whole - {UNKNOWN}), UNKNOWN])}
        added = {END_OF_TEXT: len(ids)} if with_end else {}
        model = {"type": "BPE", "vocab": ids | added, "merges": [], "unk_token": UNKNOWN}
        spec = _spec(model, added, decoder={"type": "Fuse"})
        names = {"unk_token": UNKNOWN} | ({"eos_token": END_OF_TEXT} if with_end else {})
        return cls.read(
            {
                "tokenizer.json": json.dumps(spec).encode(),
                "tokenizer_config.json": _config("PreTrainedTokenizerFast", names),
            }
        )

    @cached_property
    def ids(self) -> dict[str, int]:
        vocab = self.spec["model"]["vocab"]
        if isinstance(vocab, dict):
            return vocab
        return {text: token for token, (text, _score) in enumerate(vocab)}

    @cached_property
    def added(self) -> dict[str, int]:
        """The tokens that are found in the text before anything else is done to it."""
        return {token["content"]: token["id"] for token in self.spec.get("added_tokens") or ()}

    @cached_property
    def merges(self) -> list[str]:
        merges = self.spec["model"].get("merges", ())
        return [merge if isinstance(merge, str) else " ".join(merge) for merge in merges]

    @property
    def size(self) -> int:
        return max(itertools.chain(self.ids.values(), self.added.values())) + 1

    @cached_property
    def end_id(self) -> int | None:
        named = [
            json.loads(self.files[name]).get("eos_token")
            for name in ("tokenizer_config.json", "special_tokens_map.json")
            if name in self.files
        ]
        for end in (*named, *_USUAL_ENDS):
            text = end["content"] if isinstance(end, dict) else end
            if (token := self.added.get(text, self.ids.get(text))) is not None:
                return token
        return None

    @property
    def start_ids(self) -> tuple[int, ...]:
        after = self.spec.get("post_processor") or {}
        for processor in after.get("processors", [after]):
            if "cls" in processor:
                return (processor["cls"][1],)
            lead = itertools.takewhile(lambda p: "SpecialToken" in p, processor.get("single", ()))
            tokens = [processor["special_tokens"][piece["SpecialToken"]["id"]] for piece in lead]
            if tokens:
                return tuple(token for each in tokens for token in each["ids"])
        return ()

    @property
    def stop_ids(self) -> frozenset[int]:
        listed = json.loads(self.files.get("generation_config.json", b"{}")).get("eos_token_id")
        ids = [self.end_id, *(listed if isinstance(listed, list) else [listed])]
        return frozenset(token for token in ids if isinstance(token, int) and token < self.size)

    @property
    def named_tokens(self) -> dict[str, str]:
        return _named_tokens(self.files)

    @cached_property
    def fingerprint(self) -> str:
        """The same for any files that give the same ids."""
        words = sorted(self._words, key=self.ids.__getitem__)
        rules = None
        if not (self.is_byte_level or self.is_characters):
            model = {k: v for k, v in self.spec["model"].items() if k not in ("vocab", "merges")}
            rules = [model, self.spec.get("normalizer"), self.spec.get("pre_tokenizer")]
        parts = [words, self.added, self.merges, self.end_id, rules]
        return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True).encode())

    @property
    def is_characters(self) -> bool:
        return (
            self._is_plain_bpe
            and not self.spec.get("pre_tokenizer")
            and not self.merges
            and self.spec["model"].get("unk_token") == UNKNOWN
            and self.added.keys() <= {END_OF_TEXT, UNKNOWN}
        )

    @property
    def is_byte_level(self) -> bool:
        """Whether text is split into words and bytes as GPT-2 does it."""
        splitter = self.spec.get("pre_tokenizer") or {}
        return bool(
            self._is_plain_bpe
            and splitter.get("type") == "ByteLevel"
            and splitter.get("use_regex", True)
            and not splitter.get("add_prefix_space", True)
        )

    def byte_ranks(self) -> dict[bytes, int] | None:
        """The table for tiktoken, if it would give the same ids as these merges.

        tiktoken joins any two neighbours that spell a token, the lowest id first. That is the same
        when ids rise with the merges, and the merges turn each token's own bytes into that token.
        """
        if self.fingerprint != _OPENAI and not (self.is_byte_level and self._ranks_suffice()):
            return None
        return {word.translate(_TO_BYTES).encode("latin-1"): self.ids[word] for word in self._words}

    def _ranks_suffice(self) -> bool:
        merged = [self.ids.get(merge.replace(" ", ""), -1) for merge in self.merges]
        return (
            len(self._words) == 256 + len(merged)
            and sum(len(word) == 1 for word in self._words) == 256
            and all(low < high for low, high in itertools.pairwise([-1, *merged]))
            and not any(b.startswith(a) for a, b in itertools.pairwise(sorted(self.added)))
            and self._reaches_every_token()
        )

    def _reaches_every_token(self) -> bool:
        """Whether no earlier merge joins across the seam of a later one."""
        ids = self.ids
        halves = {ids[a + b]: (ids[a], ids[b]) for a, b in (m.split(" ") for m in self.merges)}
        joined = {pair: token for token, pair in halves.items()}
        for token, (left, right) in halves.items():
            # Undo the merges beside the seam, the latest first.
            while left in halves or right in halves:
                if right not in halves or (left in halves and left > right):
                    limit, left = left, halves[left][1]
                else:
                    limit, right = right + 1, halves[right][0]
                if limit > token or joined.get((left, right), limit) < limit:
                    return False
        return True

    @cached_property
    def _words(self) -> list[str]:
        return [text for text in self.ids if text not in self.added]

    @property
    def _is_plain_bpe(self) -> bool:
        model, added = self.spec["model"], self.spec.get("added_tokens") or ()
        return (
            model.get("type", "BPE") == "BPE"
            and "merges" in model
            and not self.spec.get("normalizer")
            and not any(model.get(option) for option in _BPE_OPTIONS)
            and not any(token.get(option) for token in added for option in _ADDED_OPTIONS)
        )


def _byte_level_spec(files: Mapping[str, bytes]) -> dict[str, Any]:
    pairs = [pair for pair in _FILE_PAIRS if all(name in files for name in pair)]
    if not pairs:
        raise BadInput(
            "The model has no tokenizer: it needs tokenizer.json, vocab.json with merges.txt, "
            "or encoder.json with vocab.bpe. Put them in its folder."
        )
    ids, merges = (files[name].decode("utf-8-sig") for name in pairs[0])
    vocab = json.loads(ids)
    lines = [line for line in merges.splitlines() if line and not line.startswith("#version")]
    added = {END_OF_TEXT: vocab[END_OF_TEXT]} if END_OF_TEXT in vocab else {}
    added |= json.loads(files.get("added_tokens.json", b"{}"))
    model = {"type": "BPE", "vocab": vocab, "merges": lines}
    spec = _spec(model, added, pre_tokenizer=_BYTE_LEVEL, decoder=_BYTE_LEVEL)
    start = _named_tokens(files).get("bos_token")
    config = json.loads(files.get("tokenizer_config.json", b"{}"))
    if start in vocab and config.get("add_bos_token"):
        first = {"SpecialToken": {"id": start, "type_id": 0}}
        one, other = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
        spec["post_processor"] = {
            "type": "TemplateProcessing",
            "single": [first, one],
            "pair": [first, one, first, other],
            "special_tokens": {start: {"id": start, "ids": [vocab[start]], "tokens": [start]}},
        }
    return spec


def _named_tokens(files: Mapping[str, bytes]) -> dict[str, str]:
    named = {}
    for file in ("special_tokens_map.json", "tokenizer_config.json"):
        for name, token in json.loads(files.get(file, b"{}")).items():
            text = token.get("content") if isinstance(token, dict) else token
            if name.endswith("_token") and isinstance(text, str):
                named[name] = text
    return named


def _spec(model: dict[str, Any], added: Mapping[str, int], **stages: Any) -> dict[str, Any]:
    options = dict.fromkeys((*_ADDED_OPTIONS, "normalized"), False) | {"special": True}
    tokens = [
        {"id": added[text], "content": text} | options
        for text in sorted(added, key=added.__getitem__)
    ]
    unused = dict.fromkeys(("normalizer", "pre_tokenizer", "post_processor"))
    return {"version": "1.0", "added_tokens": tokens, "model": model} | unused | stages


def _config(kind: str, names: Mapping[str, str]) -> bytes:
    config = {"tokenizer_class": kind, "clean_up_tokenization_spaces": False, **names}
    return json.dumps(config, indent=2).encode()
