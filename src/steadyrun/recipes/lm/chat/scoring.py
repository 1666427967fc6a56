"""`eval` and `predict` on records."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch

import steadyrun as sr
from steadyrun import readers
from steadyrun.base import console
from steadyrun.errors import BadInput
from steadyrun.models.causal import LanguageModel
from steadyrun.recipes.job import Scoring, Target
from steadyrun.recipes.lm import loading
from steadyrun.recipes.lm.chat import answers, batches
from steadyrun.recipes.lm.chat.answers import Answerer
from steadyrun.recipes.lm.chat.data import inherited_columns, target_decisions, target_layout
from steadyrun.recipes.lm.chat.preference import DEFAULT_BETA, Reference
from steadyrun.recipes.lm.prediction import TOKENS_AT_ONCE, Amounts
from steadyrun.recipes.lm.settings import Predict, Score
from steadyrun.text.records import encoding
from steadyrun.text.records.layout import ChatLayout, reasoning_in, without_reasoning
from steadyrun.text.records.reading import RecordTable
from steadyrun.text.records.record import Chat, Completion, Record, RecordAccount, Turn
from steadyrun.text.records.sets import Records
from steadyrun.text.records.source import RecordSource
from steadyrun.text.source import Source, counted


def scoring(
    target: Target, loaded: loading.Loaded, source: RecordSource, settings: Score
) -> Scoring:
    if settings.stride:
        raise BadInput("Each record is scored whole and alone. Leave out --stride.")
    model, tokenizer = loaded.model, loaded.tokenizer
    layout = target_layout(target, tokenizer, settings.chat_template)
    context = max(settings.context or model.positions, 2)
    records = source.records(layout, context).cut(context, tokenizer).shuffled()
    console.say(records.describe())
    records.warn()
    collate = batches.Collate(model.packing_limit)
    options: dict[str, Any] = {
        "answerer": Answerer(layout, bool(records.template)) if settings.generate else None,
        "tokens": settings.tokens,
        "batch_size": records.fitting(TOKENS_AT_ONCE),
    }
    if records.is_pairs:
        loss = _pair_loss(target, model, records, collate, settings)
        spec = answers.evaluation(
            records, collate, loss=loss, count=batches.count_records, **options
        )
        return Scoring(model, spec, lambda scores: scores | {"records": len(records)})

    tokens = size = 0
    for index in range(len(records)):
        for ids, trained in records[index].sequences:
            tokens += int(trained.sum())
            text = [token for token in ids[trained].tolist() if token not in layout.stop_ids]
            size += len(tokenizer.decode(text).encode())

    amounts, spec = Amounts(tokens, tokens, size), answers.evaluation(records, collate, **options)
    return Scoring(model, spec, lambda scores: amounts.present(scores) | {"records": len(records)})


def predict(
    target: Target, data: tuple[str, ...], settings: Predict, device: torch.device
) -> Iterator[dict[str, Any]]:
    source = Source.find(data, settings)
    settings = inherited_columns(target, source.files, settings)
    loaded = _load(target, settings)
    model = loaded.model.requires_grad_(False).to(device)
    layout = target_layout(target, loaded.tokenizer, settings.chat_template)
    prefers_chats = not (layout.is_plain or target_decisions(target).only_completions)

    account, ids, questions, has_chats = RecordAccount(), [], [], False
    for record in _records(source, settings, account, prefers_chats):
        question = encoding.question(record.where, record.versions[0], layout, account)
        if not question.ids:
            raise BadInput(f"{record.where}: this record has no prompt to answer. Remove it.")
        if len(question.ids) > model.positions:
            account.remark(
                record.where, "the prompt is too long for the model, and lost its start."
            )
        has_chats = has_chats or isinstance(record.versions[0], Chat)
        ids.append(record.id)
        questions.append(question)
    account.unused[:] = [name for name in account.unused if name.lower() != "id"]
    for line in account.lines(source.label):
        console.warn(line)

    answerer, unfinished = Answerer(layout, has_chats), 0
    asked = [answerer.asked(model, question.ids, settings.tokens) for question in questions]
    # Every row has the same keys, as a CSV file needs.
    has_ids, has_wanted = any(i is not None for i in ids), any(q.wanted for q in questions)
    with console.progress(f"Answering {source.label}", len(asked)) as advance:
        generated = answerer.greedy(model).answers(asked)
        for identity, question, answer in zip(ids, questions, generated, strict=True):
            unfinished += answer[-1] not in answerer.stop_ids
            advance(1)
            yield {
                **({"id": identity} if has_ids else {}),
                "prompt": question.text,
                **_shown(answerer.text(answer), layout, has_chats),
                **({"wanted": question.wanted} if has_wanted else {}),
            }
    if unfinished:
        console.warn(f"{counted(unfinished, 'answer')} had not ended. --tokens sets the limit.")


def _load(target: Target, settings: Score | Predict) -> loading.Loaded:
    trusts = settings.trust_remote_code
    return loading.load(target, trust_remote_code=trusts, base_dtype=settings.base_dtype)


def _shown(answer: str, layout: ChatLayout, is_chat: bool) -> dict[str, str]:
    if not (is_chat and layout.reasons):
        return {"prediction": answer}
    return {"prediction": without_reasoning(answer), "reasoning": reasoning_in(answer)}


def _records(
    source: Source, settings: Predict, account: RecordAccount, prefers_chats: bool
) -> Iterator[Record]:
    """In a file of plain text, each line is a prompt."""
    for path in source.files:
        if table := RecordTable.open(path, settings, answered=False):
            yield from table.records(account, prefers_chats=prefers_chats)
            continue
        if readers.kind(path) != "text" or dataclasses.replace(source, files=(path,)).encoded:
            raise BadInput(f"{path} holds tokens. Give the records themselves.")
        for number, line in readers.read_lines(path, settings.encoding):
            if line := line.strip():
                chat = Chat((Turn({"role": "user", "content": line}),))
                yield Record(f"{path}:{number}", (chat if prefers_chats else Completion(line, ""),))


def _pair_loss(
    target: Target, model: LanguageModel, pairs: Records, collate: batches.Collate, settings: Score
) -> Any:
    """Against the model that the run started from. Any other model is its own reference."""
    reference = Reference([pairs], collate)
    if not target.is_run:
        console.warn(f"{target.name} is not a run, so it is its own reference, and has no margin.")
        reference.take(model)
        return reference.loss(pairs, DEFAULT_BETA)
    recorded = sr.read_settings(target.name)
    try:
        with console.quiet(True):
            first = _load(Target(target.name, step=0), settings).model
    except BadInput:  # that checkpoint is no longer kept
        if "init_from" in recorded or not (
            base := loading.starting_model(target.name, settings.trust_remote_code)
        ):
            raise BadInput(
                f"{target.name} no longer has its first weights, which are the reference. "
                "Score these pairs during training, with --val."
            ) from None
        first = base
    reference.take(first)
    return reference.loss(pairs, recorded.get("beta", DEFAULT_BETA))
