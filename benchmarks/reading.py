"""Speed and peak memory of reading each format, beside another version of steadyrun's source.

    python benchmarks/reading.py some.txt --peer ../older/src
    python benchmarks/reading.py some.txt --megabytes 1000 --rounds 1

The text's paragraphs become records, which are repeated up to the size. The time covers telling
the encoding and the layout and reading every document once, and not tokenising.
"""

import argparse
import csv
import itertools
import json
import sys
import tempfile
import time
from pathlib import Path

import pairs

FORMATS = ("txt", "csv", "tsv", "jsonl", "json", "parquet")


def records(text: Path, megabytes: float):
    paragraphs = [each for each in text.read_text("utf-8").split("\n\n") if each.strip()]
    left = megabytes * 1e6
    for number, paragraph in enumerate(itertools.cycle(paragraphs)):
        if (left := left - len(paragraph) - 20) < 0:
            return
        yield {"id": number, "text": paragraph, "label": number % 2}


def write(path: Path, rows) -> None:
    if path.suffix == ".parquet":
        import pyarrow as pa
        import pyarrow.parquet as pq

        schema = pa.schema({"id": pa.int64(), "text": pa.string(), "label": pa.int64()})
        with pq.ParquetWriter(path, schema, use_dictionary=False) as writer:
            while some := list(itertools.islice(rows, 100_000)):
                writer.write_table(pa.Table.from_pylist(some, schema))
        return
    with path.open("w", encoding="utf-8", newline="") as file:
        if path.suffix == ".csv":
            writer = csv.DictWriter(file, ["id", "text", "label"])
            writer.writeheader()
            writer.writerows(rows)
        elif path.suffix == ".tsv":
            file.writelines(f"{row['label']}\t{' '.join(row['text'].split())}\n" for row in rows)
        elif path.suffix == ".jsonl":
            file.writelines(json.dumps(row) + "\n" for row in rows)
        elif path.suffix == ".json":
            file.write("[" + json.dumps(next(rows)))
            file.writelines(",\n" + json.dumps(row) for row in rows)
            file.write("]")
        else:
            file.writelines(row["text"] + "\n\n" for row in rows)


def read(path: Path) -> None:
    try:
        from steadyrun.readers import find_files, read_documents
    except ModuleNotFoundError:  # where version 0.1.0 has them
        from steadyrun.recipes.reading import find_files, read_documents

    start, cpu = time.perf_counter(), time.process_time()
    documents = read_documents(*find_files([str(path)]))
    characters = sum(len(part.content) for document in documents for part in document.parts)
    seconds, cpu = time.perf_counter() - start, time.process_time() - cpu
    pairs.report(seconds=seconds, cpu=cpu, characters=characters)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--peer", help="a folder that holds another version's package")
    parser.add_argument("--megabytes", type=float, default=100)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--rounds", type=int, default=pairs.ROUNDS)
    for hidden in ("--write", "--read", "--source"):
        parser.add_argument(hidden, type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.source:
        sys.path.insert(0, str(args.source))
    if args.write:
        write(args.write, records(args.text, args.megabytes))
    elif args.read:
        read(args.read)
    else:
        compare(args)


def compare(args) -> None:
    lines = []
    for name in args.formats:
        with tempfile.TemporaryDirectory() as folder:
            pairs.measure(pairs.again("--write", path := Path(folder) / f"data.{name}"))
            contenders = {"steadyrun": pairs.again("--read", path)}
            if args.peer:
                contenders["peer"] = pairs.again("--read", path, "--source", args.peer)
            results = pairs.compare(contenders, args.rounds)
        if len({results.median("characters", each) for each in contenders}) > 1:
            sys.exit(f"The two versions read other text from the {name} file.")
        peak = f"{results.median('peak_gib', 'steadyrun') * 1024:.0f} MiB at the peak"
        if args.peer:
            work = f"{args.megabytes:g} MB of {name}, {peak}"
            lines.append(results.row(work, "seconds", "steadyrun", "peer", unit="s", invert=True))
        else:
            lines.append(f"{name}: {results.median('seconds', 'steadyrun'):.2f} s, {peak}")
    print(*[pairs.HEADER] * bool(args.peer), *lines, sep="\n")


if __name__ == "__main__":
    main()
