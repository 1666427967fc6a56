"""Samples during training: printed, saved, and checked for text copied from the corpus."""

import json
import re
import textwrap
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import steadyrun as sr
from steadyrun.base import console, files, seeds
from steadyrun.base.intervals import Interval
from steadyrun.models.causal import LanguageModel
from steadyrun.models.generation import stream
from steadyrun.models.generation.sampling import Sampling
from steadyrun.recipes.lm.chat.answers import Questions
from steadyrun.text.copying import find_copied
from steadyrun.text.holdout import Text
from steadyrun.text.source import counted
from steadyrun.text.tokenizer import Tokenizer

_EXCERPT = 60  # characters
_QUOTED = 400  # characters of a question or a wanted answer


class Sampler:
    """A hook. Each step has its own file, so a resumed run rewrites rather than repeats."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        corpus: Sequence[Text],
        prompt: str,
        sampling: Sampling,
        every: Interval,
        questions: Questions | None = None,
    ) -> None:
        self._questions = questions
        self._tokenizer, self._corpus = tokenizer, corpus
        self._prompt, self._sampling, self._every = prompt, sampling, every
        self._periodic = sr.every(every, lambda run, _: self._scheduled(run))
        self._owed = False  # whether there was a step since the last sample

    def __call__(self, run: sr.Run, event: sr.events.Event) -> None:
        if isinstance(event, sr.events.Start):
            run.command(self._commanded, name="sample", lasting=False)
        if self._every == "never":
            return
        self._owed = self._owed or isinstance(event, sr.events.Step)
        self._periodic(run, event)
        match event:
            case sr.events.Start(step=0) | sr.events.End(state="finished"):
                if run.agree(self._owed or (run.is_chief and not _path(run).exists())):
                    self._scheduled(run)

    def _scheduled(self, run: sr.Run) -> None:
        self._owed = False
        self._sample(run, self._prompt, _path(run))

    def _commanded(self, run: sr.Run, prompt: str = "") -> str:
        prompt = prompt or self._prompt
        return self._sample(run, prompt, _path(run, f"-sent-{seeds.key(prompt) % 16**6:06x}"))

    def _sample(self, run: sr.Run, prompt: str, path: Path) -> str:
        with run.inference() as model:
            drawn = self._draw(run, cast(LanguageModel, model), prompt) if run.is_chief else []
        records = [self._record(run, sample) for sample in drawn]
        if not records or run.stopping:
            return ""
        for record in records:
            console.say(_shown(record))
        lines = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
        path.parent.mkdir(exist_ok=True)
        files.write(path, lines.encode(errors="replace"), durable=False)
        return "\n\n".join(record["prompt"] + record["text"] for record in records)

    def _draw(self, run: sr.Run, model: LanguageModel, prompt: str) -> list[dict[str, Any]]:
        questions, sampling = self._questions, self._sampling
        if questions and (questions.answerer.is_chat or not prompt):
            return questions.answer(model, prompt, sampling, lambda: run.stopping)
        return [{"prompt": prompt, "text": text} for text in self._generate(run, model, prompt)]

    def _generate(self, run: sr.Run, model: LanguageModel, prompt: str) -> list[str]:
        sampling = replace(self._sampling, seed=seeds.key(run.config.seed, "sample", run.step) >> 1)
        texts = [""] * sampling.samples
        for piece in stream.stream(model, self._tokenizer, prompt, sampling):
            if run.stopping:
                return []
            texts[piece.sample] += piece.text
        return texts

    def _record(self, run: sr.Run, sample: dict[str, Any]) -> dict[str, Any]:
        copied = find_copied(self._corpus, self._tokenizer, sample["text"], lambda: run.stopping)
        return {"step": run.step, **sample, "copied": copied and vars(copied)}


def _path(run: sr.Run, suffix: str = "") -> Path:
    return Path(run.folder) / "samples" / f"step-{run.step:08}{suffix}.jsonl"


def _brief(text: str) -> str:
    return text if len(text) <= _QUOTED else f"{text[: _QUOTED // 2]} ... {text[-_QUOTED // 2 :]}"


def _shown(record: dict[str, Any]) -> str:
    text = record["prompt"] + record["text"]
    if "question" in record:
        text = f"Question: {_brief(record['question'])}\nAnswer: {text}"
        text += f"\nWanted: {_brief(record['wanted'])}" if record["wanted"] else ""
    # An untrained model may write a screenful of blank lines. The file keeps them.
    text = re.sub(r"\n{4,}", "\n\n\n", text)
    # Indented, so that the model's text cannot pass for one of our own messages.
    text = textwrap.indent(text, "  | ", lambda _: True)
    shown = f"Sample at step {record['step']:,}:\n" + text.removesuffix("\n")
    if "question" in record:  # an answer is meant to be like those that were trained on
        return shown
    copied = record["copied"]
    excerpt = copied["text"][:_EXCERPT] + ("..." if len(copied["text"]) > _EXCERPT else "")
    length = counted(copied["tokens"], "token")
    return f"{shown}\n  Longest span copied from the training text: {length}, {excerpt!r}"
