import json

import pytest

from steadyrun.errors import BadInput
from steadyrun.models.encoders import load_encoder
from tests.recipes.qa.samples import save_encoder

pytestmark = pytest.mark.slow  # importing transformers takes seconds

HEAD = "AutoModelForQuestionAnswering"


def test_a_new_head_is_reported_as_untrained(tmp_path):
    encoder = load_encoder(str(save_encoder(tmp_path)), HEAD)
    assert encoder.untrained == ("qa_outputs.bias", "qa_outputs.weight")
    assert encoder.positions == 32


def test_a_folder_without_a_tokenizer_is_refused(tmp_path):
    for path in list(save_encoder(tmp_path).glob("tokenizer*")):
        path.unlink()
    with pytest.raises(BadInput, match="cannot serve as an encoder"):
        load_encoder(str(tmp_path), HEAD)


def test_a_models_own_code_is_never_run(tmp_path):
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    (save_encoder(tmp_path) / "config.json").write_text(json.dumps(config))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(BadInput, match="cannot serve as an encoder"):
        load_encoder(str(tmp_path), HEAD)
    assert not (tmp_path / "ran").exists()
