"""A recipe as the command line and `steadyrun.train` know it. Imports no torch."""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from steadyrun.base.settings import Settings
from steadyrun.recipes.job import Job, Request, Scoring, Target

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The work is done by the modules `train` and `use` of `package`.

    They are imported on first use, so that `--help` does not wait for torch.
    """

    name: str  # runs record it
    summary: str
    package: str
    settings: dict[str, type[Settings]]  # its own flags, for each command that it serves
    paths: tuple[str, ...] = ()  # settings of `train` that list files
    fixed: tuple[str, ...] = ()  # settings of `train` that a fork cannot change
    head: str | None = None  # how the names of its architectures end in transformers

    def prepare(self, request: Request, settings: Any) -> Job:
        job: Job = self._module("train").prepare(request, settings)
        return job

    def scoring(self, target: Target, data: tuple[str, ...], settings: Any) -> Scoring:
        scoring: Scoring = self._module("use").scoring(target, data, settings)
        return scoring

    def predict(
        self, target: Target, data: tuple[str, ...], settings: Any, device: torch.device
    ) -> Iterator[dict[str, Any]]:
        rows: Iterator[dict[str, Any]] = self._module("use").predict(target, data, settings, device)
        return rows

    def export(self, target: Target, out: Path, **settings: Any) -> None:
        self._module("use").export(target, out, **settings)

    def _module(self, name: str) -> Any:
        return importlib.import_module(f"{self.package}.{name}")
