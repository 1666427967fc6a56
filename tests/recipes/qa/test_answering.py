import pytest
import torch

from steadyrun.errors import BadInput
from steadyrun.models.encoders import load_encoder
from steadyrun.recipes.qa.answering import HEAD, Answerer, Search, best_answer
from steadyrun.recipes.qa.questions import Question
from steadyrun.recipes.qa.settings import Spans
from steadyrun.recipes.qa.windows import NO_ANSWER, Cutter
from tests.recipes.qa import samples

pytestmark = pytest.mark.slow  # importing transformers takes seconds

PASSAGE = " ".join(samples.FILLER * 3 + ["Greenish"] + samples.FILLER * 3)
QUESTION = Question("1", "", "Which colour?", PASSAGE, ("Greenish",))


def cut(question=QUESTION, window=24, overlap=8):
    return Cutter(samples.tokenizer(), window, overlap).cut(question)


def test_each_window_is_what_the_tokenizer_makes_of_its_part_of_the_passage():
    windows = cut(Question("1", "", "Which colour?", " ".join(samples.FILLER * 5), ()))
    words = samples.FILLER * 5
    assert len(windows) == 4
    for window, start in zip(windows, (0, 10, 20, 30), strict=True):
        wanted = samples.tokenizer()("Which colour?", " ".join(words[start : start + 18]))
        assert window.tokens.tolist() == wanted["input_ids"]
        assert window.types.tolist() == wanted["token_type_ids"]


def test_only_windows_with_the_whole_answer_point_at_it():
    decode = samples.tokenizer().decode
    found = [w.span != NO_ANSWER and decode(w.tokens[w.span[0] : w.span[1] + 1]) for w in cut()]
    assert found == [False, "greenish", "greenish", False, False]


def test_a_long_question_leaves_room_for_the_passage():
    windows = cut(Question("1", "", "which " * 500, PASSAGE, ()))
    assert max(len(window.tokens) for window in windows) == 24
    assert windows[-1].characters[-1, 1] == len(PASSAGE)


def test_an_overlap_that_allows_no_progress_is_refused():
    with pytest.raises(BadInput, match="Lower --overlap"):
        cut(overlap=20)


@pytest.mark.parametrize("longest", [1, 3, 30])
def test_the_answer_is_the_best_span_of_all_windows(longest):
    torch.manual_seed(longest)
    scored = [(window, torch.randn(len(window.tokens), 2)) for window in cut()]
    spans = [
        (logits[w.first + i, 0] + logits[w.first + j, 1], w.characters[i, 0], w.characters[j, 1])
        for w, logits in scored
        for i in range(len(w.characters))
        for j in range(i, min(i + longest, len(w.characters)))
    ]
    _, start, end = max(spans)
    answer = best_answer(PASSAGE, scored, Search(24, 8, longest, False))
    assert (answer.text, answer.start) == (PASSAGE[start:end], start)


def test_a_model_abstains_only_if_every_window_says_so():
    scored = [(window, torch.zeros(len(window.tokens), 2)) for window in cut()]
    for _, logits in scored[1:]:
        logits[0] = 9
    scored[0][1][6] = 1
    assert best_answer(PASSAGE, scored, Search(24, 8, 30, True)).text == "two"
    scored[0][1][0] = 2
    assert best_answer(PASSAGE, scored, Search(24, 8, 30, True)).text == ""
    assert best_answer(PASSAGE, scored, Search(24, 8, 30, False)).text == "two"


def test_the_loss_does_not_depend_on_padding(tmp_path):
    encoder = load_encoder(str(samples.save_encoder(tmp_path)), HEAD)
    answerer, model = Answerer(encoder, Search(24, 8, 30, False)), encoder.model.eval()
    windows = [*cut(), *cut(Question("2", "", "?", "red", ("red",)))]
    batch = answerer.collate(windows[-2:])
    assert batch["inputs"]["input_ids"].shape[1] == len(windows[-2].tokens) < 24
    alone = [answerer.loss(model, answerer.collate([window])) for window in windows]
    together = answerer.loss(model, answerer.collate(windows))
    torch.testing.assert_close(together, torch.stack(alone).mean())


def test_a_flag_wins_over_what_the_model_remembers():
    assert Search.settle(Spans(), {}, 512) == Search(384, 128, 30, False)
    known = vars(Search(300, 50, 10, True))
    assert Search.settle(Spans(answer_tokens=5), known, 512) == Search(300, 50, 5, True)
    assert Search.settle(Spans(window=60), known, 512) == Search(60, 20, 10, True)
    with pytest.raises(BadInput, match="at most 512"):
        Search.settle(Spans(window=600), known, 512)
