"""Speed and peak memory of `steadyrun encode` at two sizes, beside tiktoken's batch call.

    python benchmarks/tokenising.py some.txt

The text is repeated up to each size. steadyrun's time covers reading, decoding, tokenising and
writing. tiktoken's covers only its call, on pieces that are already in memory. Neither includes
starting Python or loading the vocabulary.
"""

import argparse
import tempfile
import time
from pathlib import Path

import pairs

MODEL = "openai-community/gpt2"
PIECE = 1 << 18  # characters in each text of tiktoken's batch


def steadyrun(path: Path) -> None:
    from steadyrun.readers import Reading
    from steadyrun.recipes.lm.loading import named_tokenizer
    from steadyrun.text.source import Source

    tokenizer, out = named_tokenizer(MODEL, []), path.with_suffix(".tokens")
    start = time.perf_counter()
    Source.find([str(path)], Reading()).write(out, tokenizer)
    pairs.report(speed=path.stat().st_size / 1e6 / (time.perf_counter() - start))
    out.unlink()


def tiktoken(path: Path) -> None:
    import tiktoken
    from tiktoken_ext.openai_public import r50k_pat_str

    from steadyrun.recipes.lm.loading import named_tokenizer
    from steadyrun.text.tokenising import cores
    from steadyrun.text.vocabulary import Vocabulary

    ranks = Vocabulary.read(named_tokenizer(MODEL, []).files()).byte_ranks()
    encoding = tiktoken.Encoding(
        "gpt2", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens={}
    )
    with path.open(encoding="utf-8") as file:
        pieces = list(iter(lambda: file.read(PIECE), ""))
    start = time.perf_counter()
    encoding.encode_ordinary_batch(pieces, num_threads=cores())
    pairs.report(speed=path.stat().st_size / 1e6 / (time.perf_counter() - start))


def repeat(text: Path, megabytes: int, folder: Path) -> Path:
    content, path = text.read_bytes(), folder / f"{megabytes}.txt"
    with path.open("wb") as file:
        while file.tell() < megabytes * 1e6:
            file.write(content)
    return path


def main() -> None:
    contenders = {"steadyrun": steadyrun, "tiktoken": tiktoken}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, help="a UTF-8 text")
    parser.add_argument("--megabytes", type=int, default=100, help="the other size is ten times it")
    parser.add_argument("--rounds", type=int, default=pairs.ROUNDS)
    parser.add_argument("--contender", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.contender:
        name, path = args.contender
        contenders[name](Path(path))
        return

    with tempfile.TemporaryDirectory() as folder:
        small, large = (repeat(args.text, args.megabytes * n, Path(folder)) for n in (1, 10))
        commands = {name: pairs.again("--contender", name, small) for name in contenders}
        results = pairs.compare(commands, args.rounds)
        # The batch call would hold the whole of the larger text and its tokens, so it sits out.
        larger = pairs.measure(pairs.again("--contender", "steadyrun", large))

    print(pairs.HEADER)
    print(results.row(f"tokenising {args.megabytes} MB", "speed", *contenders, unit="MB/s"))
    peak = results.median("peak_gib", "steadyrun")
    print(
        f"\nPeak memory: {peak * 1024:.0f} MiB at {args.megabytes} MB, and "
        f"{larger['peak_gib'] * 1024:.0f} MiB ({larger['peak_gib'] / peak:.2f}×) at ten times "
        f"that, which ran at {larger['speed']:.1f} MB/s."
    )


if __name__ == "__main__":
    main()
