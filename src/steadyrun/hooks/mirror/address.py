"""A mirror's URL, and the secrets in it that must reach no file and no terminal."""

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, unquote

from steadyrun.errors import BadInput

# A password may hold any character, so after a colon it reaches to the last "@".
_LOGIN = re.compile(r"(?<=://)(?:([^/:]*):(.*)|([^/]*))@", re.DOTALL)
_QUERY = re.compile(r"(?<=\S)\?[^\s'\"]+")
_SECRET_OPTION = re.compile(r"key|secret|token|pass|credential|auth|connection_string", re.I)
_S3 = ("s3://", "s3a://")


def holds_secret(url: str) -> bool:
    return public(url) != url


def public(url: str) -> str:
    return _LOGIN.sub("", url).partition("?")[0] if "://" in url else url


class Address:
    """`url` and `options` are for the file system's client, and `name` is for people."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self.url, self.options, self.name = url, dict(options), public(url)
        self.is_s3 = url.startswith(_S3)
        self.is_recordable = not options and not holds_secret(url)
        secrets = _secret_values(options)
        if login := _LOGIN.search(url):
            user, password, token = login.groups()
            secrets += filter(None, (user, password, token))
            if self.is_s3 and password:  # its client would take them for the bucket's name
                self.url = _LOGIN.sub("", url)
                self.options = {"key": unquote(user), "secret": unquote(password), **options}
            elif password and re.search("[/?#]", password):
                raise BadInput(
                    f"The password of the mirror {self.name} would be read as a part of its "
                    "address. Write / as %2F, ? as %3F and # as %23."
                )
        if "://" in url:
            secrets += re.findall(r"=([^&]{8,})", _LOGIN.sub("", url).partition("?")[2])
        spellings = {s for raw in secrets for s in (raw, unquote(raw), quote(raw, safe=""))}
        self._secrets = sorted(spellings, key=len, reverse=True)

    def explain(self, error: BaseException) -> str:
        """What a client's error says, without the secrets that it may quote."""
        text = _QUERY.sub("", f"{type(error).__name__}: {error}")
        for secret in self._secrets:
            text = re.sub(rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])", "***", text)
        return text


def _secret_values(options: Mapping[str, Any], *, inside: bool = False) -> list[str]:
    found = []
    for name, value in options.items():
        is_secret = inside or bool(_SECRET_OPTION.search(str(name)))
        if isinstance(value, Mapping):
            found += _secret_values(value, inside=is_secret)
        elif is_secret and value and isinstance(value, str):
            found.append(value)
    return found
