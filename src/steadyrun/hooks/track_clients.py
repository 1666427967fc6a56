"""The two trackers behind one interface. Each knows which steps it already has."""

import contextlib
import os
import re
import time
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from steadyrun.base import files
from steadyrun.errors import require
from steadyrun.store.folder import Folder
from steadyrun.store.metrics import Row

MLFLOW_OPTIONS = frozenset({"tracking_uri", "experiment_name", "experiment_id", "run_name", "tags"})

_ID_TAG = "steadyrun.id"
_MOST_METRICS, _MOST_PARAMS = 1000, 100  # in one request to MLflow
_NOT_IN_NAMES = re.compile(r"[^\w./ -]|\.(?=\.)|^[./]|/(?=[./])|/$")
_STATUSES = {"finished": "FINISHED", "failed": "FAILED"}


class Client(Protocol):
    place: str  # where the user finds the run
    last_step: int  # that the tracker has

    def send(self, rows: list[Row]) -> None:
        """Send what is new in `rows`, which begin at `last_step`."""

    def finish(self, state: str) -> None: ...


class MLflow:
    """The run is found again by a tag, so a folder that came back from a mirror finds it too."""

    def __init__(
        self, folder: Folder, run_id: str, settings: Mapping[str, Any], options: Mapping[str, Any]
    ) -> None:
        # A failure is tried again from here, and the end of a run should not wait for minutes.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
        mlflow = require("mlflow", "mlflow")
        self._entities = require("mlflow.entities", "mlflow")
        self._client = client = mlflow.MlflowClient(options.get("tracking_uri"))
        experiment = self._experiment(options)
        if found := client.search_runs([experiment], f"tags.`{_ID_TAG}` = '{run_id}'"):
            run = found[0]
            client.update_run(run.info.run_id, "RUNNING")
        else:
            tags = {**options.get("tags", {}), _ID_TAG: run_id}
            name = options.get("run_name") or folder.path.name
            run = client.create_run(experiment, tags=tags, run_name=name)
        self._id = run.info.run_id
        self._record(settings, run.data.params, run.data.tags)
        self._sent = {
            name: max(point.step for point in client.get_metric_history(self._id, name))
            for name in run.data.metrics
        }
        self.place = f"MLflow, as the run {self._id} of experiment {experiment}"
        self.last_step = -1  # a request that failed may have arrived in part

    def send(self, rows: list[Row]) -> None:
        now, points = int(time.time() * 1000), []
        for row in rows:
            for name, value in _numbers(row).items():
                if row["step"] > self._sent.get(name := _NOT_IN_NAMES.sub("_", name), -1):
                    self._sent[name] = row["step"]
                    points.append(self._entities.Metric(name, value, now, row["step"]))
            self.last_step = max(self.last_step, row["step"])
        for first in range(0, len(points), _MOST_METRICS):
            self._client.log_batch(self._id, points[first : first + _MOST_METRICS])

    def finish(self, state: str) -> None:
        self._client.set_terminated(self._id, _STATUSES.get(state, "KILLED"))

    def _experiment(self, options: Mapping[str, Any]) -> str:
        if given := options.get("experiment_id"):
            return str(given)
        if not (name := options.get("experiment_name") or os.environ.get("MLFLOW_EXPERIMENT_NAME")):
            return os.environ.get("MLFLOW_EXPERIMENT_ID") or "0"  # MLflow's own default
        experiment = self._client.get_experiment_by_name(name)
        return str(experiment.experiment_id if experiment else self._client.create_experiment(name))

    def _record(
        self, settings: Mapping[str, Any], params: Mapping[str, str], tags: Mapping[str, str]
    ) -> None:
        """A parameter cannot be changed, so a later start's value becomes a tag."""
        now = {_NOT_IN_NAMES.sub("_", name): str(value) for name, value in settings.items()}
        new = [self._entities.Param(k, v) for k, v in now.items() if k not in params]
        for first in range(0, len(new), _MOST_PARAMS):
            self._client.log_batch(self._id, params=new[first : first + _MOST_PARAMS])
        for name, value in now.items():
            if tags.get(tag := f"latest.{name}", params.get(name, value)) != value:
                self._client.set_tag(self._id, tag, value)


class WandB:
    """The run has the folder's id. Offline there is no server to ask, so a file keeps the step."""

    def __init__(
        self, folder: Folder, run_id: str, settings: Mapping[str, Any], options: Mapping[str, Any]
    ) -> None:
        wandb = require("wandb", "wandb")
        # Else it would record this process and its console, and not the trainer.
        os.environ.setdefault("WANDB_CONSOLE", "off")
        os.environ.setdefault("WANDB_X_DISABLE_META", "true")
        usual = {"id": os.environ.get("WANDB_RUN_ID") or run_id, "resume": "allow"}
        usual["name"] = os.environ.get("WANDB_NAME") or folder.path.name
        self._run = run = wandb.init(**{**usual, **options})
        run.config.update(dict(settings), allow_val_change=True)
        self._mark = folder.path / ".wandb-offline-step" if run.offline else None
        self.last_step = run.step - 1
        if self._mark:
            with contextlib.suppress(OSError, ValueError):
                self.last_step = max(int(self._mark.read_text()), self.last_step)
        self._names: set[str] | None = None  # sent for `last_step`, while that step is still open
        self.place = f"W&B, offline, in {run.settings.sync_dir}" if run.offline else f"{run.url}"

    def send(self, rows: list[Row]) -> None:
        before = self.last_step
        for row in rows:
            if row["step"] > self.last_step:
                self.last_step, self._names = row["step"], set()
            if self._names is None or row["step"] < self.last_step:
                continue
            if new := {k: v for k, v in _numbers(row).items() if k not in self._names}:
                self._run.log(new, step=self.last_step, commit=False)
                self._names.update(new)
        if self._mark and self.last_step != before:
            files.write(self._mark, str(self.last_step).encode(), durable=False)

    def finish(self, state: str) -> None:
        self._run.finish(exit_code=0 if state in ("finished", "stopped") else 1)


CLIENTS: dict[str, Callable[..., Client]] = {"wandb": WandB, "mlflow": MLflow}


def _numbers(row: Row) -> dict[str, float]:
    return {k: float(v) for k, v in row.items() if k != "step" and isinstance(v, int | float)}
