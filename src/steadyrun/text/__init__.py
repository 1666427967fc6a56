"""From documents to tokens: tokenizers, token files and corpora."""
