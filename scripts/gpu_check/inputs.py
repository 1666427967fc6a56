"""Generated text and tables, and models with random weights."""

import random
from pathlib import Path

import torch

import steadyrun as sr
from steadyrun.text.tokenizer import character_tokenizer
from tests.recipes.classify import reviews
from tests.recipes.ctr.samples import write_shop
from tests.recipes.qa import samples as questions

LETTERS = "abcdefghijklmnopqrstuvwxyz .\n"


def describe(name: str) -> str:
    if (device := sr.pick_device(name)).type != "cuda":
        return f"{device.type}, {torch.get_num_threads()} threads"
    gpu = torch.cuda.get_device_properties(device)
    return (
        f"{torch.cuda.device_count()} × {gpu.name}, {gpu.total_memory / 2**30:.0f} GiB, "
        f"capability {gpu.major}.{gpu.minor}, CUDA {torch.version.cuda}"
    )


def write(place: Path, device: str) -> None:
    """`gpt2` is of full size on an accelerator, for memory and speed. The rest is small."""
    import transformers

    draw = random.Random(0)
    words = ["".join(draw.choices(LETTERS[:26], k=draw.randint(2, 7))) for _ in range(50)]
    sentences = (" ".join(draw.choices(words, k=9)) + ".\n" for _ in range(2000))
    (place / "text.txt").write_text("".join(sentences))
    reviews.write_lines(place / "reviews.txt", 120)
    reviews.save_encoder(place / "encoder")
    questions.write_squad(place / "squad.json", questions.paragraphs(40))
    questions.save_encoder(place / "reader")
    write_shop(place / "shop.csv")

    tokenizer = character_tokenizer(LETTERS, with_end=True)
    ends = dict.fromkeys(("bos_token_id", "eos_token_id"), tokenizer.end_id)
    small = {"n_layer": 2, "n_embd": 64, "n_head": 2, "n_positions": 64, "vocab_size": 512}
    llama = transformers.LlamaConfig(
        vocab_size=tokenizer.vocab_size,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=64,
        **ends,
    )
    no_dropout = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
    gpt2 = transformers.GPT2Config(**small if device == "cpu" else {}, **no_dropout, **ends)
    for name, config, dtype in (("llama", llama, torch.bfloat16), ("gpt2", gpt2, torch.float32)):
        torch.manual_seed(0)
        transformers.AutoModelForCausalLM.from_config(config).to(dtype).save_pretrained(
            place / name
        )
        for file, content in tokenizer.files().items():
            (place / name / file).write_bytes(content)
