"""The flags that say how records are read and laid out. Imports no torch."""

from dataclasses import dataclass

from steadyrun.base.settings import setting
from steadyrun.errors import BadInput
from steadyrun.readers.settings import Reading


@dataclass(frozen=True, kw_only=True)
class RecordReading(Reading):
    """How to read the data. What is left open is detected."""

    prompt_column: str | None = setting(
        None, "the column of the user's turn; else detected", metavar="COLUMN"
    )
    answer_column: str | None = setting(
        None, "the column of the answer; else detected", metavar="COLUMN"
    )
    chat_template: str = setting(
        "auto",
        "the layout of chats; auto is the model's own, and plain if it has none",
        metavar="auto|plain|FILE",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.text_column and self.names_columns:
            raise BadInput("Give --text-column, or --prompt-column and --answer-column, not both.")

    @property
    def names_columns(self) -> bool:
        return bool(self.prompt_column or self.answer_column)
