"""The run folder: what is where, its format, and the small files that describe it."""

import contextlib
import functools
import itertools
import json
import operator
import os
import re
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from steadyrun.base import files, toml
from steadyrun.errors import BadInput, Damaged

FORMAT = 2  # what is written; every earlier one is read

Location = str | os.PathLike[str]

_SIGNATURE = re.compile(rb'"program": ?"steadyrun", ?"format": ?\d')
_LONGEST_MANIFEST = 1 << 26
_SETTINGS_SEAL = re.compile(rb"# checksum ([0-9a-f]{32}), size (\d+), parity (\d+)\n")


class Folder:
    def __init__(self, path: Location) -> None:
        self.name = os.fspath(path)  # as the user wrote it, for messages
        self.path = files.expanded(path).absolute()
        self.marker = self.path / "run.json"
        self.settings = self.path / "settings.toml"
        self.journal = self.path / "journal.jsonl"
        self.metrics = self.path / "metrics.jsonl"
        self.status = self.path / "status.json"
        self.lock = self.path / ".lock"
        self.aside = self.path / "aside"
        self.assets = self.path / "assets"
        self.checkpoints = self.path / "checkpoints"
        self.evals = self.path / "evals"
        self.inbox = self.path / "inbox"
        self.samples = self.path / "samples"
        self.tensorboard = self.path / "tensorboard"

    def __str__(self) -> str:
        return self.name

    @classmethod
    def existing(cls, path: Location) -> "Folder":
        folder = cls(path)
        if not folder.holds_run:
            problem = "is not a run folder" if folder.path.exists() else "does not exist"
            raise BadInput(f"{folder} {problem}. Name the folder that was given to --run.")
        with contextlib.suppress(Damaged):  # the next start writes it again
            folder.read_marker()
        return folder

    @property
    def holds_run(self) -> bool:
        return holds_run(self.path)

    def check_usable(self) -> None:
        """Refuse a folder that holds something other than a run that this version can open."""
        if self.holds_run:
            self.existing(self.name)
            return
        nearest = next(path for path in (self.path, *self.path.parents) if path.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
            raise BadInput(f"Cannot keep a run in {self}: {nearest} is not a writable folder.")
        names = os.listdir(self.path) if nearest == self.path else []  # noqa: PTH208
        if others := sorted(n for n in names if not n.startswith(".") and n != "lost+found"):
            raise BadInput(
                f"{self} holds something that is not a run ({others[0]}). "
                "Name a new or empty folder."
            )

    def step_manifests(self) -> list[Path]:
        """The files that commit a checkpoint, whole or not. None of them is read."""
        return list(self.checkpoints.glob("step-*.json"))

    def read_marker(self) -> dict[str, Any]:
        return read_sealed(self.marker)

    def describe(self, assets: Mapping[str, bytes], run_id: str | None = None) -> None:
        """Write the marker, which makes this a run, and then the assets that it lists."""
        for name in assets:
            _check_asset_name(name)
        sums = {name: files.checksum(content) for name, content in assets.items()}
        marker = {"program": "steadyrun", "format": FORMAT, "id": run_id or new_id()}
        _write_if_different(self.marker, files.seal({**marker, "assets": sums}))
        for inner in (self.checkpoints, self.inbox, *([self.assets] if assets else [])):
            files.make_folder(inner)
        for name, content in assets.items():
            _write_if_different(self.assets / name, content)

    def write_settings(self, settings: Mapping[str, Any]) -> None:
        import tomli_w

        given = {name: value for name, value in settings.items() if value is not None}
        # TOML cannot hold the surrogates that stand for a file name's undecodable bytes.
        # The blank line keeps the first setting out of the comment, should a line break be damaged.
        body = b"\n" + tomli_w.dumps(given).encode(errors="surrogateescape")
        seal = f"# checksum {files.checksum(body)}, size {len(body)}, parity {_parity(body)}\n"
        _write_if_different(self.settings, seal.encode() + body)


def holds_run(folder: Path) -> bool:
    """Whether any of the files that only a run has is ours; all the others may be damaged."""
    sealed = itertools.chain(
        (folder / "run.json", folder / "journal.jsonl", folder / "checkpoints/index.json"),
        folder.glob("checkpoints/step-*.json"),
    )
    for path in sealed:
        with contextlib.suppress(OSError, ValueError):
            if path.is_file():  # opening a pipe would wait for ever
                with path.open("rb") as file:
                    if is_own(file.readline(_LONGEST_MANIFEST)):
                        return True
    return False


def is_own(line: bytes) -> bool:
    """Whether steadyrun wrote this first line of a file. Mentioning its name is not enough."""
    with contextlib.suppress(ValueError):
        return bool(files.unseal(line))
    return _SIGNATURE.search(line) is not None  # damaged elsewhere, or of a later format


def new_id() -> str:
    return secrets.token_hex(4)


def read_sealed(path: Path) -> dict[str, Any]:
    """A sealed JSON file that carries a format version."""
    try:
        content = files.retry_read(Path.read_bytes, path)
    except FileNotFoundError:
        raise Damaged(f"{path} is missing") from None
    return parse_sealed(content, path)


def parse_sealed(content: bytes, path: object) -> dict[str, Any]:
    """As `read_sealed`, for the content of the file that `path` names."""
    try:
        record = files.unseal(content)
    except ValueError as error:
        # A later format may be sealed in another way. One flipped digit is damage, though.
        claimed = _claimed_format(content)
        if str(path).endswith("run.json") or claimed > 9:
            _check_format(path, claimed)
        raise Damaged(f"{path} is damaged: {error}") from None
    _check_format(path, record.get("format", FORMAT))
    return record


def read_assets(run: Location) -> dict[str, bytes]:
    """The small files that the run keeps beside its weights, verified."""
    folder = Folder.existing(run)
    assets = {}
    for name, expected in folder.read_marker()["assets"].items():
        _check_asset_name(name)
        path = folder.assets / name
        assets[name] = path.read_bytes() if path.is_file() else b""
        if files.checksum(assets[name]) != expected:
            raise Damaged(f"{path} is damaged or missing. Resuming the run writes it again.")
    return assets


def read_settings(run: Location) -> dict[str, Any]:
    """The settings of the run's latest start."""
    path = Folder.existing(run).settings
    settings = read_toml(path)
    if settings_condition(path.read_bytes()) == "damaged":
        raise Damaged(
            f"{path} is damaged: one bit has changed. Run the `steadyrun train` command or the "
            "script again, which writes it anew. If you edited it, delete its first line."
        )
    return settings


def settings_condition(content: bytes) -> Literal["whole", "edited", "damaged", "unsealed"]:
    """People may edit settings.toml, so only what looks like one flipped bit counts as damage."""
    if not (seal := _SETTINGS_SEAL.match(content)):
        return "unsealed"
    body = content[seal.end() :]
    if files.checksum(body) == seal[1].decode():
        return "whole"
    flipped = len(body) == int(seal[2]) and (_parity(body) ^ int(seal[3])).bit_count() == 1
    return "damaged" if flipped else "edited"


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return parse_toml(path.read_bytes())
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path} is not valid TOML: {error}.") from None


def parse_toml(content: bytes) -> dict[str, Any]:
    encoding = "utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    return toml.loads(content.decode(encoding, "surrogateescape"))


def _parity(content: bytes) -> int:
    return functools.reduce(operator.xor, content, 0)


def _claimed_format(content: bytes) -> int:
    with contextlib.suppress(ValueError, TypeError, KeyError, OverflowError, RecursionError):
        return int(json.loads(content)["format"])
    return FORMAT


def _check_format(path: object, version: int) -> None:
    if version > FORMAT:
        raise BadInput(
            f"{path} has format {version}, and this steadyrun reads up to format {FORMAT}. "
            "Upgrade steadyrun."
        )


def _check_asset_name(name: str) -> None:
    if Path(name).name != name or name.startswith("."):
        raise BadInput(f"An asset needs a plain file name, not {name!r}.")


def _write_if_different(path: Path, content: bytes) -> None:
    if not path.is_file() or path.read_bytes() != content:
        files.write(path, content)
