"""Tiny files, models and objects, under the names that the manual takes for granted."""

import gzip
import json
from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import steadyrun as sr
from tests import toy
from tests.recipes.classify import reviews
from tests.recipes.ctr import samples as clicks
from tests.recipes.qa import samples as questions
from tests.text.records.models import chat, save_model, save_rows

CHATS = [chat(f"{n} squared?", str(n * n)) for n in range(60)]
SCRIPT = """
import torch

import steadyrun as sr

torch.manual_seed(0)
weight = torch.zeros(2)
loop = sr.Loop("runs/script", state={"weight": weight})
for epoch in loop.over(range(3)):
    for _ in loop.over(range(4)):
        weight += torch.randn(2)
        loop.log(loss=weight.norm())
"""


def write_all(folder):
    (folder / "train.py").write_text(SCRIPT)
    _write_models(folder)
    _write_texts(folder)
    _write_tables(folder)
    return folder


def _write_models(folder):
    """A path that exists wins over a name on the hub, so the commands need no change."""
    names = {
        save_model(folder / "tiny-gpt2", None, "gpt2"): "gpt2 openai-community/gpt2",
        save_model(folder / "tiny-llama"): (
            "HuggingFaceTB/SmolLM2-135M HuggingFaceTB/SmolLM2-135M-Instruct"
        ),
        questions.save_encoder(folder / "tiny-bert"): (
            "distilbert/distilbert-base-uncased sentence-transformers/all-MiniLM-L6-v2"
        ),
        _save_answerer(folder): "distilbert/distilbert-base-cased-distilled-squad",
    }
    for model, spelled in names.items():
        for name in spelled.split():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).symlink_to(model)


def _save_answerer(folder):
    from transformers import BertForQuestionAnswering

    answerer = questions.save_encoder(folder / "tiny-answerer")
    BertForQuestionAnswering.from_pretrained(answerer).save_pretrained(answerer)
    return answerer


def _write_texts(folder):
    for name in ("book.txt", "letters.txt", "letters/1.txt", "wiki/1.txt", "corpus/1.txt"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("".join(f"It was day {n} of {name}.\n" for n in range(100)))
    (dumps := folder / "dumps/a").mkdir(parents=True)
    (dumps / "1.jsonl.gz").write_bytes(gzip.compress(b'{"text": "It was a dump."}\n' * 20))
    for name in ("chats", "test", "intents-train"):
        save_rows(folder / f"{name}.jsonl", CHATS[:4] if name == "test" else CHATS[:24])
    pairs = [{"prompt": f"{n} squared?", "chosen": f"{n * n}", "rejected": "no"} for n in range(20)]
    save_rows(folder / "pairs.jsonl", pairs)


def _write_tables(folder):
    table = "".join(f"{label},{text}\n" for label, text in reviews.reviews(60))
    for name in ("reviews.csv", "test.csv"):
        (folder / name).write_text("label,text\n" + table)
    for name in ("new.txt", "all-texts.txt"):
        reviews.write_lines(folder / name, 60, labelled=False)
    for name in ("train", "dev", "test", "questions", "squad-train-part", "xquad-en"):
        questions.write_squad(folder / f"{name}.json", questions.paragraphs(8))
    flat = [{"context": each["context"], **each["qas"][0]} for each in questions.paragraphs(4)]
    (folder / "first150.jsonl").write_text("\n".join(map(json.dumps, flat)))
    for name in ("day1", "day2", "day3", "day4", "criteo-10k"):
        clicks.write_criteo(folder / f"{name}.tsv")
    clicks.write_criteo(folder / "new.tsv", labelled=False)


def names(page):
    """What a page's Python expects the reader's own script to have defined."""
    torch.manual_seed(0)
    return _NAMES.get(page, _imports)()


def _imports():
    return {"sr": sr, "torch": torch, "nn": nn, "F": F}


def _for_the_readme():
    """It has to import the rest itself."""
    model, data = nn.Linear(2, 1), TensorDataset(torch.rand(8, 2), torch.rand(8, 1))
    loader = DataLoader(data, batch_size=2, shuffle=True)
    return {"F": F, "model": model, "optimizer": toy.adamw(model), "loader": loader}


def _classifier(body="encoder"):
    return nn.Sequential(OrderedDict({body: nn.Linear(4, 4), "head": nn.Linear(4, 2)}))


def _examples():
    return TensorDataset(torch.randn(80, 4), torch.randint(2, (80,)))


def _run(folder="runs/any", model=None, **options):
    task = sr.Task(_examples(), lambda model, batch: F.cross_entropy(model(batch[0]), batch[1]))
    usual = {"optimizer": toy.adamw, "tasks": task, "config": sr.Config(steps=2)}
    return sr.Run(folder, model or _classifier(), **usual | options)


def _for_the_library():
    _run("runs/pretrained", _classifier("body")).fit()
    return _imports() | {
        "model": _classifier(),
        **dict.fromkeys(("train_set", "val_set", "test_set", "windows"), _examples()),
        "some_run": _run,
        "generator": nn.Linear(4, 4),
        "critic": nn.Linear(4, 1),
        "images": torch.randn(80, 4),
        "critic_loss": lambda model, batch: model["d"](batch).square().mean(),
        "generator_loss": lambda model, batch: model["d"](model["g"](batch)).square().mean(),
    }


def _for_the_loop():
    generator, critic = nn.Linear(4, 4), nn.Linear(4, 1)
    return _imports() | {
        "G": generator,
        "D": critic,
        "opt_g": toy.adamw(generator),
        "opt_d": toy.adamw(critic),
        "loader": DataLoader(torch.randn(4, 4), batch_size=2),
        "loss": 1.0,
        "model": nn.RNN(4, 4),
    }


_NAMES = {
    "README.md": _for_the_readme,
    "library.md": _for_the_library,
    "loop.md": _for_the_loop,
    "steering.md": lambda: _imports() | {"run": _run()},
}
