import gzip
import tracemalloc

import pytest

from steadyrun.errors import BadInput
from steadyrun.readers import limits, read_documents, read_lines, read_text

TEXT = "“Ça va?” — it’s a naïve café,\n\nwhere crème brûlée costs 5 €.\n"
RUSSIAN = "Мой дядя самых честных правил,\nКогда не в шутку занемог,\nОн уважать себя заставил\n"
JAPANESE = "吾輩は猫である。名前はまだ無い。どこで生れたかとんと見当がつかぬ。\n"
POLISH = "Dziś piękność twą w całej ozdobie widzę i opisuję, bo tęsknię po tobie.\n"
CZECH = "Hrdliččin zval ku lásce hlas, svou lásku slavík růži pěl, kde borový zaváněl háj.\n"
TURKISH = "Bütün insanlar hür, haysiyet ve haklar bakımından eşit doğarlar.\n"
ICELANDIC = "Hver maður er borinn frjáls og jafn öðrum að virðingu, og ber þeim að breyta.\n"
ITALIAN = "Perché la città è più bella così? Può darsi, però lunedì andrò là.\n"
HUNGARIAN = "A hűvös őszi időben a gyerekek a felső udvarban játszottak, erős szél fújt.\n"
SPANISH = "El niño llegó mañana a la estación, y preguntó dónde está el baño.\n"
WIDE = ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]


def text_of(path, encoding=None):
    return "".join(read_text(path, encoding))


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252", *WIDE])
def test_one_text_reads_the_same_however_it_is_saved_and_cut(save, piece, encoding, line_end):
    content = TEXT.replace("\n", line_end).encode(encoding)
    for size in (1, 3, 1000):
        piece(size)
        assert text_of(save("a.txt", content)) == TEXT
    assert text_of(save("a.txt.gz", gzip.compress(content))) == TEXT


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (RUSSIAN, "cp1251"),
        (RUSSIAN, "koi8-r"),
        (RUSSIAN, "utf-16-le"),
        (JAPANESE, "shift_jis"),
        (RUSSIAN, "cp866"),
        (HUNGARIAN, "cp1250"),
        (SPANISH, "mac_roman"),
        ("今日は天気が良いので、散歩します。\n", "shift_jis"),
        (POLISH, "cp1250"),
        (CZECH, "cp1250"),
        (TURKISH, "cp1254"),
        (ICELANDIC, "cp1252"),
        (ITALIAN, "cp1252"),
    ],
    ids=lambda value: value[:9],
)
def test_other_languages_keep_their_letters(save, text, encoding):
    for times in (1, 5):
        assert text_of(save("a.txt", (text * times).encode(encoding))) == text * times


def test_windows_1252_may_show_only_after_megabytes(save):
    text = "plain words\n" * 300_000 + "café"
    path = save("a.txt", text.encode("cp1252"))
    assert text_of(path) == text
    assert read_documents(path).description == "Windows-1252, plain text"


@pytest.mark.parametrize("start", [TEXT, "plain\nASCII\nwords\n"])
def test_a_bad_byte_in_utf8_is_named_by_its_line(save, start):
    content = (start * 70_000).replace("\n", "\r\n").encode() + b"caf\xe9\n" + TEXT.encode()
    with pytest.raises(BadInput, match=r"a\.txt:210001: .*UTF-8.*--encoding"):
        text_of(save("a.txt", content))


def test_files_of_two_encodings_joined_together_are_refused(save):
    with pytest.raises(BadInput, match=r"a\.txt:7: "):
        text_of(save("a.txt", (TEXT * 2).encode() + (TEXT * 5).encode("cp1252")))


@pytest.mark.parametrize(
    "text",
    [
        "id,price\n" + "".join(f"{n},£{n * 7}.50\n" for n in range(100)),
        "id,name\n" + "1,José\n2,Søren\n3,Genève\n4,Müller\n5,Tromsø\n6,São Paulo\n" * 9,
        "It’s fine\n",
    ],
    ids=["pounds", "names", "apostrophe"],
)
def test_among_look_alikes_windows_1252_wins(save, text):
    assert text_of(save("a.csv", text.encode("cp1252"))) == text


def test_a_close_call_is_told_once_with_its_flag(save, capsys):
    path = save("a.txt", "un café à emporter".encode("cp1252"))
    assert text_of(path) == text_of(path) == "un café à emporter"
    (told,) = capsys.readouterr().err.splitlines()
    assert "a.txt is read as Windows-1252, but could be" in told and "--encoding" in told
    assert text_of(save("b.txt", TEXT.encode("cp1252"))) == TEXT
    assert capsys.readouterr().err == ""


def test_a_code_page_is_told_from_where_it_first_shows(save):
    text = "plain words\n" * 10_000 + RUSSIAN * 40
    assert text_of(save("a.txt", text.encode("cp1251"))) == text


def test_the_flag_settles_what_cannot_be_told(save):
    path = save("a.txt", JAPANESE.encode("utf-16-be"))
    with pytest.raises(BadInput, match=r"a\.txt .*--encoding"):
        text_of(path)
    assert text_of(path, "utf-16-be") == JAPANESE


def test_one_bad_byte_does_not_turn_utf8_into_a_code_page(save):
    with pytest.raises(BadInput, match=r"a\.txt:4: .*UTF-8.*--encoding"):
        text_of(save("a.txt", TEXT.encode() + b"caf\xe9\n"))


def test_a_byte_order_mark_wins_over_the_flag_and_utf16_needs_none(save):
    assert text_of(save("a.txt", TEXT.encode("utf-8-sig")), "cp1251") == TEXT
    assert text_of(save("b.txt", TEXT.encode("utf-16-be")), "UTF-16") == TEXT


def test_unusual_characters_are_kept_and_end_no_line(save):
    line = "e\u0301 \u2028 \x85 \x0c \xa0 \u202e 👩\u200d💻 \ufffd \ufeff \x1b[1m"
    assert list(read_lines(save("a.txt", f"{line}\n\nend"))) == [(1, line), (2, ""), (3, "end")]


def test_stray_zeros_do_not_make_a_file_utf16(save):
    text = "a line from a fixed-width export, with a zero at its very end.\0\n" * 9
    assert text_of(save("a.txt", text)) == text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (bytes(range(256)), "does not look like text"),
        (gzip.compress(TEXT.encode()), "is compressed.* extension"),
        (TEXT.encode("utf-16")[:-1], r"a\.txt:3: .*UTF-16"),
    ],
    ids=["binary", "gzip", "utf-16"],
)
def test_what_is_not_whole_text_is_refused(save, content, message):
    with pytest.raises(BadInput, match=message):
        text_of(save("a.txt", content))


def test_text_with_no_line_break_streams_in_bounded_memory(save):
    path = save("a.txt.gz", gzip.compress("café au lait ".encode() * 100_000) * 30)
    tracemalloc.start()
    try:
        (document,) = read_documents(path)
        length = sum(len(part.content) for part in document.parts)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert length == 39_000_000
    assert peak < 12_000_000


def test_lines_span_pieces_up_to_the_limit(save, piece, monkeypatch):
    piece(4)
    monkeypatch.setattr(limits, "RECORD", 20)
    lines = read_lines(save("a.txt", "x" * 20 + "\r\n" + "y" * 21))
    assert next(lines) == (1, "x" * 20)
    with pytest.raises(BadInput, match=r"a\.txt:2: .*limit of 20"):
        next(lines)
