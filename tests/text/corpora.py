"""Token files from a few words."""

import json

from steadyrun.readers import Reading
from steadyrun.text.source import Source
from tests.text.vocabularies import tokenizer_of


def tokens_of(*paths, family="gpt2", **options):
    return Source.find([str(p) for p in paths], Reading(**options)).tokens(tokenizer_of(family))


def save(path, content):
    """A text as it is, or a list of records as JSON Lines."""
    if not isinstance(content, str):
        content = "".join(json.dumps(record) + "\n" for record in content)
    path.write_text(content, encoding="utf-8")
    return path
