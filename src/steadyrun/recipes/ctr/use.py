"""`eval`, `predict` and `export` for click models."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from steadyrun import readers
from steadyrun.recipes.bundle import open_bundle, read_manifest
from steadyrun.recipes.ctr.clicks import load_clicks
from steadyrun.recipes.ctr.columns import Columns, open_table, read_records
from steadyrun.recipes.ctr.models import Architecture, ClickModel
from steadyrun.recipes.ctr.scoring import collate, evaluation
from steadyrun.recipes.ctr.settings import Predict, Score
from steadyrun.recipes.job import Scoring, Target


def scoring(target: Target, data: tuple[str, ...], settings: Score) -> Scoring:
    columns, model = _load(target)
    return Scoring(model, evaluation(load_clicks(data, columns, settings)))


def predict(
    target: Target, data: tuple[str, ...], settings: Predict, device: torch.device
) -> Iterator[dict[str, Any]]:
    paths = readers.find_files(data)
    columns, model = _load(target)
    model.to(device)
    for path in paths:
        table = open_table(path, settings, columns.order)
        name = table.find(["id"])
        if settings.id_column is not None:
            name = table.column(settings.id_column, usual=(), flag="--id-column")
        for rows, records in read_records(table, columns, settings, labelled=False):
            batch = collate(records)
            with torch.no_grad():
                logits = model(batch["numbers"].to(device), batch["codes"].to(device))
            for row, probability in zip(rows, logits.sigmoid().tolist(), strict=True):
                place = {"file": str(path)} if len(paths) > 1 else {}
                key = {"id": row.cells[name]} if name else {}
                yield {**place, "line": row.line, **key, "probability": float(f"{probability:.7g}")}


def export(target: Target, out: Path) -> None:
    bundle = open_bundle(target, "ctr")
    bundle.export(ClickModel(describe(bundle.assets)[1]), out)


def describe(assets: Mapping[str, bytes]) -> tuple[Columns, Architecture]:
    fields = read_manifest(assets)
    return Columns(**fields["columns"]), Architecture(**fields["architecture"])


def _load(target: Target) -> tuple[Columns, ClickModel]:
    bundle = open_bundle(target, "ctr")
    columns, shape = describe(bundle.assets)
    model = ClickModel(shape)
    bundle.load(model)
    return columns, model
