"""Sampling GPT-2 124M with top-k 40 on the CPU, beside transformers and llama.cpp.

Each contender makes the same number of tokens after a warm-up; loading is not timed. llama.cpp
takes part if `llama-bench` is on PATH and the `gguf` package is installed. Its figure leaves out
choosing and decoding the tokens, which the others pay for.
"""

import argparse
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import pairs

MODEL = "openai-community/gpt2"
PROMPT = "The"
TOP_K = 40
GGUF_NAMES = {
    "wte": "token_embd",
    "wpe": "position_embd",
    "ln_f": "output_norm",
    "h.": "blk.",
    "ln_1": "attn_norm",
    "attn.c_attn": "attn_qkv",
    "attn.c_proj": "attn_output",
    "ln_2": "ffn_norm",
    "mlp.c_fc": "ffn_up",
    "mlp.c_proj": "ffn_down",
}


def steadyrun(quantize: str | None) -> Callable[[int], int]:
    from steadyrun.models.generation.sampling import Engine, Sampling
    from steadyrun.models.generation.stream import stream
    from steadyrun.recipes.lm.engine import load

    loaded = load(MODEL, Engine(device="cpu", quantize=quantize))

    def sample(tokens: int) -> int:
        sampling = Sampling(tokens=tokens, top_k=TOP_K, ignore_end=True, seed=0)
        pieces = stream(loaded.model, loaded.tokenizer, PROMPT, sampling)
        return sum(piece.token is not None for piece in pieces)

    return sample


def transformers() -> Callable[[int], int]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(MODEL)
    prompt = AutoTokenizer.from_pretrained(MODEL)(PROMPT, return_tensors="pt")

    def sample(tokens: int) -> int:
        made = model.generate(
            **prompt, do_sample=True, top_k=TOP_K, min_new_tokens=tokens, max_new_tokens=tokens
        )
        return made.shape[1] - prompt.input_ids.shape[1]

    return sample


CONTENDERS = {
    "fp32": partial(steadyrun, None),
    "int8": partial(steadyrun, "int8"),
    "transformers": transformers,
}


def time_contender(name: str, tokens: int, threads: int) -> None:
    import torch

    torch.set_num_threads(threads)
    sample = CONTENDERS[name]()
    sample(32)
    start = time.perf_counter()
    made = sample(tokens)
    pairs.report(speed=made / (time.perf_counter() - start))


def write_gguf(path: Path, kind: str) -> None:
    import gguf

    from steadyrun.recipes.job import Target
    from steadyrun.recipes.lm.loading import load

    model = load(Target(MODEL)).model
    sizes = model.architecture
    writer = gguf.GGUFWriter(path, "gpt2")
    writer.add_block_count(sizes.layers)
    writer.add_context_length(sizes.positions)
    writer.add_embedding_length(sizes.width)
    writer.add_feed_forward_length(4 * sizes.width)
    writer.add_head_count(sizes.heads)
    writer.add_layer_norm_eps(sizes.epsilon)
    writer.add_vocab_size(sizes.vocab_size)
    writer.add_tokenizer_model("none")  # llama-bench feeds it token ids
    for name, tensor in model.state_dict().items():
        stored = gguf.GGMLQuantizationType[kind if tensor.ndim > 1 and "wpe" not in name else "F32"]
        for ours, theirs in GGUF_NAMES.items():
            name = name.replace(ours, theirs)
        writer.add_tensor(name, gguf.quantize(tensor.numpy(), stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def time_llama(path: Path, tokens: int, threads: int) -> pairs.Figures:
    flags = f"-p 0 -n {tokens} -t {threads} -r 1 -ngl 0 -o json".split()
    output = subprocess.run(["llama-bench", "-m", path, *flags], capture_output=True, check=True)
    return {"speed": json.loads(output.stdout)[0]["avg_ts"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--rounds", type=int, default=pairs.ROUNDS)
    parser.add_argument("--contender", choices=CONTENDERS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.contender:
        time_contender(args.contender, args.tokens, args.threads)
        return

    contenders = {name: pairs.again("--contender", name) for name in CONTENDERS}
    matches = [("fp32", "transformers"), ("int8", "transformers")]
    with tempfile.TemporaryDirectory() as folder:
        if shutil.which("llama-bench") and importlib.util.find_spec("gguf"):
            for ours, kind in (("fp32", "F32"), ("int8", "Q8_0")):
                path, peer = Path(folder, f"{kind}.gguf"), f"llama.cpp {kind}"
                write_gguf(path, kind)
                contenders[peer] = partial(time_llama, path, args.tokens, args.threads)
                matches.append((ours, peer))
        else:
            print("Leaving out llama.cpp: it needs llama-bench and gguf.", file=sys.stderr)
        results = pairs.compare(contenders, args.rounds)
    print(pairs.HEADER)
    for ours, peer in sorted(matches, key=lambda match: match[0]):
        print(results.row(f"sampling GPT-2 124M, {ours}", "speed", ours, peer, unit="tokens/s"))


if __name__ == "__main__":
    main()
