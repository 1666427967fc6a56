"""Tiny models on disk, as other programs save them."""

import string

import torch

from steadyrun.models.gpt2 import GPT2, Architecture
from steadyrun.models.hub import import_transformers
from steadyrun.recipes.lm.loading import for_training, model_files
from steadyrun.text.tokenizer import character_tokenizer

TOKENIZER = character_tokenizer(string.ascii_lowercase + " .é\n", with_end=True)
TEXT = "the quick brown fox jumps over the lazy dog at the café.\n"
TOKENS = torch.tensor([TOKENIZER.encode(TEXT[:12]), TOKENIZER.encode(TEXT[12:24])])

_DECODER = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 32,
}
CONFIGS = {
    "gpt2": {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 32},
    "llama": _DECODER | {"tie_word_embeddings": True},
    "gpt_neox": _DECODER,
    "gemma2": _DECODER | {"head_dim": 8, "final_logit_softcapping": 0.5},
    "phi": _DECODER,  # its head has a bias
    "opt": _DECODER | {"ffn_dim": 32, "word_embed_proj_dim": 16},
    "mamba": {"hidden_size": 16, "num_hidden_layers": 2, "state_size": 4},
    "openai-gpt": {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 32},  # has no cache
    "bert": _DECODER,
}


def write_files(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folder


def shake(model):
    """Move every trainable weight, so that no mistake hides behind a zero or a one."""
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.2 * torch.randn(parameter.shape, generator=generator)
    return model.eval()


def tiny_gpt2(vocab_size=TOKENIZER.vocab_size, width=16, heads=2, layers=2):
    torch.manual_seed(0)
    return shake(GPT2(Architecture(vocab_size, 32, layers, heads, width)))


def save_gpt2(folder, model):
    from safetensors.torch import save

    weights = {"model.safetensors": save(model.hf_tensors(), {"format": "pt"})}
    return write_files(folder, weights | TOKENIZER.files() | model_files(model, TOKENIZER.end_id))


def save_with_transformers(folder, kind, dtype=torch.float32, **options):
    """Returns the model as transformers itself loads it back."""
    transformers = import_transformers()
    ends = dict.fromkeys(("bos_token_id", "eos_token_id"), TOKENIZER.end_id)
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=TOKENIZER.vocab_size, **ends, **CONFIGS[kind]
    )
    torch.manual_seed(0)
    model = shake(transformers.AutoModelForCausalLM.from_config(config))
    model.to(dtype).save_pretrained(folder, **options)
    return load_with_transformers(write_files(folder, TOKENIZER.files()))


def load_with_transformers(folder):
    model, report = import_transformers().AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    return model


def trainable(name, **given):
    names = ("tokenizer", "layers", "heads", "width", "positions", "dropout", "lora")
    unset = dict.fromkeys(names) | {"trust_remote_code": False, "assets": {}}
    return for_training(str(name), **unset | given)


@torch.no_grad()
def logits(model, tokens=TOKENS):
    """Of one of our models, or of one from transformers or peft."""
    output = model.eval()(tokens)
    return model.logits(output) if isinstance(output, torch.Tensor) else output.logits


def assert_same_logits(model, other, tokens=TOKENS):
    torch.testing.assert_close(logits(model, tokens), logits(other, tokens), atol=1e-4, rtol=1e-4)
