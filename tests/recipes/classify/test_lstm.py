import pytest
import torch

from steadyrun.recipes.classify.batches import classify, collate, embed
from steadyrun.recipes.classify.lstm import (
    LstmClassifier,
    LstmLanguageModel,
    Shape,
    StandardisedEmbedding,
)
from steadyrun.recipes.classify.vocabulary import Vocabulary

COUNTS = [1, 9, 5, 3, 2, 1]
TEXTS = [[1, 2, 3, 4, 5, 1, 2], [3, 0], [5, 4, 3, 2], [2, 2, 1]]


def batch_of(texts):
    return collate([[(text, 0)] for text in texts])


def test_embeddings_are_standard_over_running_text_whatever_their_scale():
    torch.manual_seed(0)
    embedding = StandardisedEmbedding(COUNTS, 4, dropout=0.0)
    text = torch.repeat_interleave(torch.tensor(COUNTS))
    before = embedding(text)
    torch.testing.assert_close(before.mean(0), torch.zeros(4))
    torch.testing.assert_close(before.var(0, correction=0), torch.ones(4))
    embedding.weight.data.mul_(100).add_(1)
    torch.testing.assert_close(embedding(text), before)


@pytest.mark.parametrize("two_way", [False, True])
@pytest.mark.parametrize("group", [None, 3])
def test_logits_depend_on_neither_padding_nor_batch_mates(two_way, group):
    torch.manual_seed(0)
    model = LstmClassifier(Shape(4, 5, two_way), COUNTS, 0.0, classes=3)

    def logits(texts):
        batch = batch_of(texts)
        return classify(model, embed(model, batch), batch.mask, group)

    torch.testing.assert_close(logits(TEXTS), torch.cat([logits([text]) for text in TEXTS]))


def test_two_ways_equal_a_packed_bidirectional_lstm():
    torch.manual_seed(0)
    model, batch = LstmClassifier(Shape(4, 5), COUNTS, 0.0, classes=3), batch_of(TEXTS)
    reference = torch.nn.LSTM(4, 5, bidirectional=True)
    backwards = {f"{name}_reverse": t for name, t in model.lstm_back.state_dict().items()}
    reference.load_state_dict(model.lstm.state_dict() | backwards)
    rnn = torch.nn.utils.rnn
    packed = rnn.pack_sequence([model.embedding(torch.tensor(text)) for text in TEXTS], False)
    pooled = [states.amax(0) for states in rnn.unpack_sequence(reference(packed)[0])]
    found = classify(model, embed(model, batch), batch.mask)
    torch.testing.assert_close(found, model.head(torch.stack(pooled)))


@pytest.mark.parametrize("two_way", [False, True])
def test_the_language_model_averages_over_real_words_alone(two_way):
    torch.manual_seed(0)
    model = LstmLanguageModel(Shape(4, 5, two_way), COUNTS, 0.0)
    sums = [model(*batch_of([text])[:2]) * (len(text) - 1) for text in TEXTS]
    expected = sum(sums) / sum(len(text) - 1 for text in TEXTS)
    torch.testing.assert_close(model(*batch_of(TEXTS)[:2]), expected)


def test_a_vocabulary_grows_without_moving_its_words():
    first = Vocabulary().extended(["B a, b"], most=4)
    grown = Vocabulary.from_assets(first.assets()).extended(["c c c d a"], most=4)
    assert first.encode("b a ,") == grown.encode("b a ,") == [1, 2, 3]
    assert grown.counts == {"<unknown>": 1, "b": 2, "a": 2, ",": 1, "c": 3}
    assert grown.encode("d") == grown.encode("") == [0]


def test_words_are_found_in_any_script():
    vocabulary = Vocabulary().extended(["Café\xa0好看 फ़िल्म"], most=9)
    assert len(vocabulary.counts) == 5
    assert vocabulary.encode("CAFE\u0301 看") == [1, 3]
