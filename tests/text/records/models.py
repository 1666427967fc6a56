"""Tiny chat models on disk, with the templates of real ones as the `trl` package ships them."""

import functools
import importlib.util
import json
from pathlib import Path

import tokenizers
from tokenizers import decoders, pre_tokenizers, processors, trainers

from tests.support import cli

TEMPLATES = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
# For each template: its first token, the end of a text, the end of a turn, and its other tokens.
FAMILIES = {
    "llama3": ("<|begin_of_text|>", "<|end_of_text|>", "<|eot_id|>"),
    "llama3_2": ("<|begin_of_text|>", "<|end_of_text|>", "<|eot_id|>"),
    "qwen2_5": (None, "<|endoftext|>", "<|im_end|>"),
    "qwen3": (None, "<|endoftext|>", "<|im_end|>"),
    "smollm2": (None, "<|endoftext|>", "<|im_end|>"),
    "gemma": ("<bos>", "<eos>", "<end_of_turn>"),
    "gemma3": ("<bos>", "<eos>", "<end_of_turn>"),
    "phi3": ("<s>", "<|endoftext|>", "<|end|>"),
    "phi4": (None, "<|endoftext|>", "<|im_end|>"),
    "deepseek_r1_distill": ("<｜begin▁of▁sentence｜>", *["<｜end▁of▁sentence｜>"] * 2),
    None: ("<s>", "</s>", "</s>"),
}
_OTHERS = """<|start_header_id|> <|end_header_id|> <|im_start|> <|im_sep|> <start_of_turn> <|user|>
<|assistant|> <|system|> <think> </think> <tool_call> </tool_call>""".split()  # noqa: SIM905
_WORDS = "The capital of Peru is Lima. When does the ferry leave? At ten. And back? At six. yes no"

FERRY = [
    {"role": "user", "content": "When does the ferry leave?"},
    {"role": "assistant", "content": "At ten."},
    {"role": "user", "content": "And back?"},
    {"role": "assistant", "content": "At six."},
]


def chat(question, answer):
    turns = {"user": question, "assistant": answer}
    return {"messages": [{"role": role, "content": text} for role, text in turns.items()]}


def save_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@functools.cache
def _tokenizer_json(family):
    start, end, turn = FAMILIES[family]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        special_tokens=list(dict.fromkeys(filter(None, [end, start, turn, *_OTHERS]))),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([_WORDS, "user assistant system model"], trainer)
    if start:
        first = [(start, tokenizer.token_to_id(start))]
        tokenizer.post_processor = processors.TemplateProcessing(f"{start} $A", None, first)
    return tokenizer.to_str()


def save_tokenizer(folder, family):
    """Its `eos_token` is not the end of a turn, so that has to be found in the template."""
    start, end, _ = FAMILIES[family]
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": start, "eos_token": end}
    if family:
        config["chat_template"] = (TEMPLATES / f"{family}.jinja").read_text("utf-8")
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer.json").write_text(_tokenizer_json(family), "utf-8")
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"pad_token": end}))
    return folder


def their_tokenizer(folder):
    import transformers

    return transformers.AutoTokenizer.from_pretrained(folder)


def save_model(folder, family="llama3", kind="llama", **changes):
    import torch
    import transformers

    from tests.models.saved_models import shake

    tokenizer = their_tokenizer(save_tokenizer(folder, family))
    sizes = {
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "intermediate_size": 32,
        "num_key_value_heads": 1,
        "head_dim": 16,
        "max_position_embeddings": 512,
        "tie_word_embeddings": True,
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
    }
    config = transformers.AutoConfig.for_model(kind, vocab_size=len(tokenizer), **sizes | changes)
    torch.manual_seed(0)
    shake(transformers.AutoModelForCausalLM.from_config(config)).save_pretrained(folder)
    return folder


def inspect(data, model, *flags):
    return cli("inspect", data, "--model", model, "--json", *flags)


def trained_texts(example, tokenizer):
    """The text of each run of trained tokens."""
    runs, before = [], False
    for token, trained in zip(example["ids"], example["trained"], strict=True):
        if trained and not before:
            runs.append([])
        if before := trained:
            runs[-1].append(token)
    return [tokenizer.decode(run) for run in runs]
