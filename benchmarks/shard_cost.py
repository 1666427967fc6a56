"""What one rank's part of a checkpoint costs, in CPU time on one core, and what its manifest does.

The tensors are those of one of --ranks shards of a Llama-shaped model of 6.7B parameters with
AdamW. The manifest is the one that all the ranks together would make. One process does it all.
"""

import argparse
import pickle
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from steadyrun.store import delta, tensor_file
from steadyrun.store.manifest import Manifest, check_file, data_name, group_of
from steadyrun.store.snapshot import Shard, Snapshot

WIDTH, INNER, WORDS, LAYERS = 4096, 11008, 32000, 32
TOKEN = "0" * 13


def shapes() -> dict[str, tuple[int, ...]]:
    block = {f"self_attn.{name}_proj": (WIDTH, WIDTH) for name in "qkvo"}
    block |= {"mlp.gate_proj": (INNER, WIDTH), "mlp.up_proj": (INNER, WIDTH)}
    block |= {"mlp.down_proj": (WIDTH, INNER), "norm_1": (WIDTH,), "norm_2": (WIDTH,)}
    model = {f"layers.{n}.{name}": shape for n in range(LAYERS) for name, shape in block.items()}
    model |= {"embed_tokens": (WORDS, WIDTH), "lm_head": (WORDS, WIDTH), "norm": (WIDTH,)}
    state = {f"model/{name}.weight": shape for name, shape in model.items()}
    for number, shape in enumerate(model.values()):
        for moment in ("exp_avg", "exp_avg_sq"):
            state[f"optimizer/of/main/state/{number}/{moment}"] = shape
    return state


def timed(work: str, action: Callable[[], object]):
    began = time.process_time()
    result = action()
    print(f"| {work} | {time.process_time() - began:.2f} s |", flush=True)
    return result


def whole_manifest(mine: delta.Delta, written: dict, ranks: int) -> Manifest:
    """As if every rank had written what this one did."""
    tensors, listed = {}, {}
    for name, stored in mine.tensors.items():
        [piece], pieces = stored.pieces, []
        for rank in range(ranks):
            file = data_name(1, TOKEN, group_of(name), rank)
            listed[file] = written[piece.base[0]]
            start, stop, checksum = rank * piece.stop, (rank + 1) * piece.stop, f"{rank:032}"
            pieces.append(
                replace(piece, start=start, stop=stop, checksum=checksum, base=(file, name))
            )
        tensors[name] = replace(stored, pieces=tuple(pieces))
    return Manifest("step", 1, tensors=tensors, files=listed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=64)
    ranks = parser.parse_args().ranks
    torch.set_num_threads(1)
    shards = {
        name: Shard(torch.full((shape[0] // ranks, *shape[1:]), number + 1.0), 0, shape)
        for number, (name, shape) in enumerate(shapes().items())
    }
    size = sum(shard.tensor.nbytes for shard in shards.values())
    print(f"| work on {size / 1e9:.2f} GB in {len(shards)} tensors | CPU time |\n| --- | --- |")

    snapshot = Snapshot()
    timed("copy aside, the first time", lambda: snapshot.begin(shards, copy=True))
    timed("copy aside, later", lambda: snapshot.begin(shards, copy=True))
    mine = timed(
        "hash to find what changed",
        lambda: delta.plan(shards, None, lambda name: data_name(1, TOKEN, group_of(name), 0)),
    )
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        written = timed(
            "write, hash and sync",
            lambda: {k: tensor_file.write(folder / k, v) for k, v in mine.contents.items()},
        )
        timed("read and verify", lambda: [check_file(folder / k, v) for k, v in written.items()])

        manifest = whole_manifest(mine, written, ranks)
        content = timed("write the manifest", manifest.to_bytes)
        (folder / manifest.name).write_bytes(content)
        manifest = timed("read the manifest", lambda: Manifest.read(folder / manifest.name))
        timed("hand it to another rank", lambda: pickle.loads(pickle.dumps(manifest)))
    pieces = len(shards) * ranks
    print(f"\n{pieces:,} pieces, {len(content) / 1e6:.1f} MB, {len(content) / pieces:.0f} B each")


if __name__ == "__main__":
    main()
