"""Sampling GPT-2 124M and SmolLM2-135M on the CPU, beside llama.cpp and transformers.

Each contender has a fresh process and the same threads, and makes the same number of tokens after
a warm-up. Loading is not timed, and nor is the one compilation that a machine needs, which is done
first. steadyrun and transformers read a prompt of one token, choose with top-k 40 and keep their
keys and values in fp32; steadyrun decodes the text too. llama.cpp's figure is `llama-bench`'s with
its defaults, which leaves out choosing and decoding and keeps them in fp16. SmolLM2's weights are
published in bf16, and llama.cpp is timed with both of its 16-bit types.

llama.cpp takes part if `llama-bench` is on PATH and the `gguf` package is installed. Its files are
written once to `--folder`. They have the models' weights but no tokenizer, and serve only to time.
Use a build that suits the CPU, as Debian's does: conda-forge's uses no AVX, and is no fair peer.
"""

import argparse
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import pairs

from steadyrun.base import cache

MODELS = {"GPT-2 124M": "openai-community/gpt2", "SmolLM2-135M": "HuggingFaceTB/SmolLM2-135M"}
# A model, our weights, and llama.cpp's types to compare them with.
ROWS = (
    ("GPT-2 124M", "fp32", ("F32",)),
    ("GPT-2 124M", "int8", ("Q8_0",)),
    ("SmolLM2-135M", "bf16", ("BF16", "F16")),
    ("SmolLM2-135M", "int8", ("Q8_0",)),
)
PROMPT = "The"
TOP_K = 40


def steadyrun(name: str, weights: str) -> Callable[[int], int]:
    from steadyrun.models.generation.native.library import LIBRARY
    from steadyrun.models.generation.sampling import Engine, Sampling
    from steadyrun.models.generation.stream import stream
    from steadyrun.recipes.lm.engine import load

    how = {"quantize": weights} if weights == "int8" else {"base_dtype": weights}
    loaded = load(name, Engine(device="cpu", **how))
    if not LIBRARY.wait():
        sys.exit("There is no compiled code to time.")

    def sample(tokens: int) -> int:
        sampling = Sampling(tokens=tokens, top_k=TOP_K, ignore_end=True, seed=0)
        pieces = stream(loaded.model, loaded.tokenizer, PROMPT, sampling)
        return sum(piece.token is not None for piece in pieces)

    return sample


def transformers(name: str) -> Callable[[int], int]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(name)
    prompt = AutoTokenizer.from_pretrained(name)(PROMPT, return_tensors="pt")

    def sample(tokens: int) -> int:
        made = model.generate(
            **prompt, do_sample=True, top_k=TOP_K, min_new_tokens=tokens, max_new_tokens=tokens
        )
        return made.shape[1] - prompt.input_ids.shape[1]

    return sample


def time_contender(name: str, weights: str, tokens: int, threads: int) -> None:
    import torch

    torch.set_num_threads(threads)
    sample = transformers(name) if weights == "transformers" else steadyrun(name, weights)
    sample(min(tokens, 32))
    start = time.perf_counter()
    made = sample(tokens)
    pairs.report(speed=made / (time.perf_counter() - start))


def write_gguf(path: Path, name: str, kind: str) -> None:
    import gguf
    import numpy as np
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    config, family = model.config, model.config.model_type
    unfinished = path.with_suffix(".part")
    writer = gguf.GGUFWriter(unfinished, family)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")  # llama-bench feeds it token ids
    if family == "gpt2":
        writer.add_feed_forward_length(4 * config.hidden_size)
        writer.add_layer_norm_eps(config.layer_norm_epsilon)
    else:
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.upper()], config.num_hidden_layers)
    for key, parameter in model.named_parameters():
        values = parameter.detach().numpy()
        values = np.ascontiguousarray(values.T if ".c_" in key else values)  # GPT-2's Conv1D
        stored = gguf.GGMLQuantizationType[kind if values.ndim > 1 and "wpe" not in key else "F32"]
        theirs = names.get_name(key, try_suffixes=(".weight", ".bias"))
        writer.add_tensor(theirs, gguf.quantize(values, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    unfinished.rename(path)


def time_llama(path: Path, tokens: int, threads: int) -> pairs.Figures:
    flags = f"-p 0 -n {tokens} -t {threads} -r 1 -ngl 0 -o json".split()
    output = subprocess.run(["llama-bench", "-m", path, *flags], capture_output=True, check=True)
    return {"speed": json.loads(output.stdout)[0]["avg_ts"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--rounds", type=int, default=pairs.ROUNDS)
    parser.add_argument("--folder", type=Path, default=cache.folder("benchmarks"))
    parser.add_argument("--without-transformers", action="store_true")
    parser.add_argument("--contender", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.contender:
        time_contender(*args.contender, args.tokens, args.threads)
        return

    has_llama = shutil.which("llama-bench") and importlib.util.find_spec("gguf")
    if not has_llama:
        print("Leaving out llama.cpp: it needs llama-bench and gguf.", file=sys.stderr)
    args.folder.mkdir(parents=True, exist_ok=True)
    contenders: dict[str, pairs.Contender] = {}
    matches = []
    for model, weights, kinds in ROWS:
        name, ours = MODELS[model], f"{model}, {weights}"
        contenders[ours] = pairs.again("--contender", name, weights)
        for kind in kinds if has_llama else ():
            path, peer = args.folder / f"{Path(name).name}-{kind}.gguf", f"{model} llama.cpp {kind}"
            if not path.exists():
                write_gguf(path, name, kind)
            contenders[peer] = partial(time_llama, path, args.tokens, args.threads)
            matches.append((ours, peer))
        if not args.without_transformers:
            peer = f"{model} transformers"
            contenders[peer] = pairs.again("--contender", name, "transformers")
            matches.append((ours, peer))
    results = pairs.compare(contenders, args.rounds)
    print(pairs.HEADER)
    for ours, peer in matches:
        print(results.row(f"sampling {ours}", "speed", ours, peer, unit="tokens/s"))


if __name__ == "__main__":
    main()
