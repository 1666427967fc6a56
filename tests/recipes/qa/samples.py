"""A tiny encoder, and questions that it can learn in seconds."""

import json
import random

COLOURS = ["red", "green", "blue", "black", "white", "pink"]
FILLER = ["one", "two", "three", "four", "five", "six", "seven", "eight"]
SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]


def tokenizer():
    from transformers import BertTokenizer

    words = [*SPECIAL, *COLOURS, *FILLER, "which", "colour", "?", ".", "##ish", "a", "b"]
    return BertTokenizer(vocab={word: number for number, word in enumerate(words)})


def save_encoder(folder):
    import torch
    from transformers import BertConfig, BertModel

    words = tokenizer()
    config = BertConfig(
        vocab_size=len(words),
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=32,
        max_position_embeddings=32,
    )
    torch.manual_seed(0)
    BertModel(config).save_pretrained(folder)
    words.save_pretrained(folder)
    return folder


def paragraphs(count, seed=0, impossible=0.0):
    """Each passage, of one to three windows, hides one colour among numbers."""
    draw = random.Random(seed)
    for number in range(count):
        words = draw.choices(FILLER, k=draw.randint(5, 50))
        entry = {"id": f"q{number}", "question": "Which colour?", "answers": []}
        if draw.random() < impossible:
            entry["is_impossible"] = True
        else:
            words.insert(draw.randrange(len(words)), colour := draw.choice(COLOURS).title())
            entry["answers"] = [{"text": colour, "answer_start": " ".join(words).index(colour)}]
        yield {"context": " ".join(words), "qas": [entry]}


def write_squad(path, paragraphs):
    path.write_text(json.dumps({"data": [{"title": "t", "paragraphs": list(paragraphs)}]}))
    return path
