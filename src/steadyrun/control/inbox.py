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
        posted = replace(command, id=f"{time.time_ns()}-{new_id()}")
        files.make_folder(self._path)
        self.put(posted)
        return posted

    def put(self, command: Command) -> None:
        files.write(self._file(command.id, "command"), json.dumps(asdict(command)).encode())

    def waiting(self, known: set[str] | frozenset[str] = frozenset()) -> list[Command]:
        """The commands with no answer yet, in the order sent, but for those in `known`."""
        commands = []
        for path in sorted(self._path.glob("*.command")):
            if _COMMAND.fullmatch(path.name) and path.stem not in known:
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
            sent = path.name.partition("-")[0]
            if sent.isdecimal() and time.time() - int(sent) / 1e9 > _STALE_SECONDS:
                path.unlink(missing_ok=True)

    def _file(self, command_id: str, suffix: str) -> Path:
        return self._path / f"{command_id}.{suffix}"
