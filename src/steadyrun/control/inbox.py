"""Commands and their answers as files, so that steering needs no port and crosses machines."""

import contextlib
import json
import re
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from steadyrun.base import files
from steadyrun.control.commands import Command
from steadyrun.store.folder import Folder, new_id

_COMMAND = re.compile(r"\d+-[0-9a-f]+\.command")
_STALE_SECONDS = 3600


@dataclass(frozen=True)
class Answer:
    step: int | None  # the completed step after which it took effect; None if it has to wait
    message: str = ""
    refused: bool = False


class Inbox:
    def __init__(self, folder: Folder) -> None:
        self._path = folder.inbox

    def post(self, command: Command) -> Command:
        files.make_folder(self._path)
        # It goes behind all that wait, whatever the clocks of their senders said.
        number = max([time.time_ns(), *(_number(path) + 1 for path in self._commands())])
        posted = replace(command, id=f"{number}-{new_id()}")
        self.put(posted)
        return posted

    def put(self, command: Command) -> None:
        files.write(self._file(command.id, "command"), json.dumps(asdict(command)).encode())

    def waiting(self, known: set[str] | frozenset[str] = frozenset()) -> list[Command]:
        """The commands with no answer yet, in order of arrival, but for those in `known`."""
        commands = []
        for path in self._commands():
            if path.stem not in known:
                with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
                    command = Command.of(json.loads(path.read_bytes()))
                    commands.append(replace(command, id=path.stem, origin="send"))
        return commands

    def answer(self, command: Command, answer: Answer) -> None:
        content = json.dumps(asdict(answer)).encode()
        files.write(self._file(command.id, "answer"), content, durable=False)
        self.withdraw(command)

    def collect(self, command: Command) -> Answer | None:
        path = self._file(command.id, "answer")
        try:
            answer = Answer(**json.loads(path.read_bytes()))
        except (OSError, ValueError):
            return None
        with contextlib.suppress(OSError):
            path.unlink()
        return answer

    def withdraw(self, command: Command) -> None:
        self._file(command.id, "command").unlink(missing_ok=True)
        files.sync(self._path)

    def tidy(self) -> None:
        """Remove answers that nobody came back for."""
        for path in self._path.glob("*.answer"):
            with contextlib.suppress(FileNotFoundError):
                ours = _COMMAND.fullmatch(f"{path.stem}.command")
                if ours and time.time() - path.stat().st_mtime > _STALE_SECONDS:
                    path.unlink()

    def _commands(self) -> list[Path]:
        paths = (path for path in self._path.glob("*.command") if _COMMAND.fullmatch(path.name))
        return sorted(paths, key=lambda path: (_number(path), path.name))

    def _file(self, command_id: str, suffix: str) -> Path:
        return self._path / f"{command_id}.{suffix}"


def _number(path: Path) -> int:
    return int(path.name.partition("-")[0])
