"""Small tokenizers of each family, trained on a small text."""

import functools
import random

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from steadyrun.text.tokenizer import character_tokenizer, tokenizer_from_files

END = "<|endoftext|>"
FAMILIES = ("gpt2", "split", "sentencepiece", "char")

_SENTENCE = "the a king's men sang, ran. 1234567 aaaa abab ==== Привет 日本語 🙂 we'll \n \n\n \t"


def prose(words, seed=0):
    return " ".join(random.Random(seed).choices([*_SENTENCE.split(" "), " "], k=words))


@functools.cache
def trained(family):
    """The tokenizer as the `tokenizers` package has it."""
    tokenizer, options = Tokenizer(models.BPE()), {}
    if family == "sentencepiece":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    else:
        options = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        if family == "split":
            words = Regex(r" ?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+\n*|\s+")
            as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
            split = pre_tokenizers.Split(words, "isolated")
            tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, as_bytes])
    trainer = trainers.BpeTrainer(
        vocab_size=310, special_tokens=[END], show_progress=False, **options
    )
    tokenizer.train_from_iterator([prose(2000)], trainer)
    if family == "sentencepiece":  # as Llama has it: no words, and a space before each text
        tokenizer.pre_tokenizer = None
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(steps)
        steps = [decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
        tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


@functools.cache
def tokenizer_of(family="gpt2"):
    if family == "char":
        return character_tokenizer(prose(2000), with_end=True)
    return tokenizer_from_files({"tokenizer.json": trained(family).to_str().encode()})
