"""Made-up reviews whose class one word gives away, and a tiny encoder that knows their words."""

import random

CUES = {"bad": ("awful", "dull"), "fine": ("okay", "plain"), "good": ("great", "lovely")}
FILLER = ("the", "film", "was", "quite", "a", "story", "and", "cast", "so", "very")
TINY = ("--width", 8, "--hidden", 8, "--batch-size", 12, "--lr", 0.02, "--threads", 1)


def reviews(count, seed=0):
    """(label, text) pairs, in long runs of one label."""
    draw, found = random.Random(seed), []
    for label, cues in CUES.items():
        for _ in range(count // len(CUES)):
            words = [draw.choice(cues), *draw.choices(FILLER, k=draw.randint(3, 9))]
            draw.shuffle(words)
            found.append((label, " ".join(words)))
    return found


def write_lines(path, count, seed=0, labelled=True):
    lines = [f"{label} {text}" if labelled else text for label, text in reviews(count, seed)]
    path.write_text("\n".join(lines) + "\n")
    return path


def save_encoder(folder, labels=()):
    """A random BERT: bare, or a sequence classifier if there are `labels`."""
    import torch
    import transformers

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *FILLER]
    words += [cue for cues in CUES.values() for cue in cues]
    config = transformers.BertConfig(
        vocab_size=len(words),
        hidden_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
        max_position_embeddings=16,
        initializer_range=0.1,
        **({"id2label": dict(enumerate(labels))} if labels else {}),
    )
    torch.manual_seed(0)
    kind = transformers.BertForSequenceClassification if labels else transformers.BertModel
    model = kind(config)
    model.get_input_embeddings().weight.data.mul_(
        10
    )  # words stand out from positions: it learns fast
    model.save_pretrained(folder)
    transformers.BertTokenizer({word: i for i, word in enumerate(words)}).save_pretrained(folder)
    return folder
