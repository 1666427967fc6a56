"""Tiny runs of each recipe: their inputs, and the commands that wrote `format-1/NAME`."""

import json

from tests.recipes.classify import reviews
from tests.recipes.ctr.samples import write_shop
from tests.recipes.qa.samples import paragraphs, save_encoder, write_squad

TEXT = "".join(f"line {n} of {n * n}\n" for n in range(100))
SCRATCH = "--model scratch --layers 1 --heads 2 --width 8 --sample-tokens 4"
COMMANDS = {
    "classify": "classify reviews.txt --width 8 --hidden 8 --batch-size 12",
    "qa": "qa squad.json --model encoder --batch-size 4",
    "ctr": "ctr shop.csv --label-column clicked --batch-size 32",
    "lora": "lm text.txt --model base --lora 2 --sample-tokens 4",  # base: a copy of format-1/lm
    "chat": f"lm chats.jsonl {SCRATCH} --context 64 --batch-size 2",
    "ranks": f"lm text.txt {SCRATCH} --context 8 --batch-size 4 --nproc 2",
}


def write_inputs(folder):
    (folder / "text.txt").write_text(TEXT)
    reviews.write_lines(folder / "reviews.txt", 100)
    write_squad(folder / "squad.json", paragraphs(20))
    write_shop(folder / "shop.csv", 200)
    with (folder / "chats.jsonl").open("w") as file:
        for n in range(60):
            question = {"role": "user", "content": f"{n} squared?"}
            answer = {"role": "assistant", "content": str(n * n)}
            print(json.dumps({"messages": [question, answer]}), file=file)
    save_encoder(folder / "encoder")


def command(name, run, steps=4):
    """To be run in the folder of the inputs."""
    shared = f"--steps {steps} --threads 1 --log-every 1 --schedule constant"
    return "train", *COMMANDS[name].split(), "--run", run, *shared.split()
