"""Chat templates, run in Jinja's sandbox as transformers runs them."""

import datetime
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from steadyrun.errors import BadInput
from steadyrun.text.records.messages import REASONING, Message

FILE = "chat_template.jinja"

_CONFIG = "tokenizer_config.json"
_PLAIN = """\
{%- if tools %}{{ 'Tools: ' + tools | tojson + '\\n' }}{% endif %}
{%- for message in messages %}
    {{- message.role | capitalize + ':' }}
    {%- if message.content %}{{ ' ' + message.content }}{% endif %}
    {%- for call in message.tool_calls or [] %}{{ ' ' + call.function | tojson }}{% endfor %}
    {{- '\\n' }}
    {%- if message.role == 'assistant' %}{{ eos_token }}{% endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ 'Assistant:' }}{% endif %}"""


class Refused(Exception):
    """The template cannot render these messages."""


class Template:
    """`date` is what the template is told of today, so that the clock cannot change its tokens."""

    def __init__(self, source: str, name: str, tokens: Mapping[str, str], date: str) -> None:
        self.source, self.name, self._tokens = source, name, tokens
        self._now = datetime.datetime.fromisoformat(date)
        try:
            self._compiled = _compile(source)
        except (jinja2.TemplateSyntaxError, RecursionError, SyntaxError) as error:
            line, cause = getattr(error, "lineno", 1), getattr(error, "message", None) or error
            raise BadInput(
                f"{name}:{line}: the chat template is broken: {str(cause).rstrip('.')}. "
                "Mend it, or give --chat-template another file, or plain."
            ) from None

    def render(self, messages: Sequence[Message], *, asking: bool, **variables: Any) -> str:
        """With `asking`, the text ends where the assistant's answer begins."""
        both = [m | {"thinking": m[REASONING]} if REASONING in m else m for m in messages]
        fixed = {"messages": both, "add_generation_prompt": asking, "strftime_now": self._strftime}
        try:
            return self._compiled.render(
                {"tools": None, "documents": None, **self._tokens, **variables, **fixed}
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise Refused(str(error).rstrip(".") or type(error).__name__) from None

    def _strftime(self, format: str) -> str:
        return self._now.strftime(format)


def plain_source(start: str) -> str:
    """`User:` and `Assistant:` lines, after the text `start`. Each answer has its end token."""
    return (f"{{{{- {json.dumps(start)} }}}}\n" if start else "") + _PLAIN


def is_plain(source: str) -> bool:
    return source.endswith(_PLAIN)


def own_source(files: Mapping[str, bytes]) -> str | None:
    """The template among a tokenizer's files."""
    if FILE in files:
        return files[FILE].decode(errors="replace").replace("\r\n", "\n")
    source = json.loads(files.get(_CONFIG, b"{}")).get("chat_template")
    if isinstance(source, list):  # several, by name
        source = {each.get("name"): each.get("template") for each in source}.get("default")
    return source if isinstance(source, str) and source else None


def with_source(files: Mapping[str, bytes], source: str) -> dict[str, bytes]:
    """A tokenizer's files with this template, and no other that some program would prefer."""
    if source == own_source(files):
        return dict(files)
    config = json.loads(files.get(_CONFIG, b"{}"))
    config.pop("chat_template", None)
    return {**files, FILE: source.encode(), _CONFIG: json.dumps(config, indent=2).encode()}


class _Generation(jinja2.ext.Extension):
    """Some templates mark their answers for transformers. The marks write nothing."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


@functools.lru_cache(maxsize=8)
def _compile(source: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json  # Jinja's own escapes for HTML, and sorts the keys
    return environment.from_string(source, {"raise_exception": _raise})


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
