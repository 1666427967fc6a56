from hypothesis import given, settings
from hypothesis import strategies as st

from steadyrun.base import files
from steadyrun.hooks.mirror.history import History


def line(number, kind="skip"):
    return files.seal({"step": number, "kind": kind, "token": f"{number:08}", "at": {"step": 1}})


LINES = [line(number, "skip" if number % 4 else "start") for number in range(10)]
WHOLE = b"".join(LINES)
PLACES = st.integers(0, len(WHOLE) - 1)


def flipped(content, at, bit=0):
    return content[:at] + bytes([content[at] ^ 1 << bit]) + content[at + 1 :]


@settings(derandomize=True, deadline=None)
@given(PLACES, st.integers(0, 7), st.sampled_from(["flip", "cut", "cut and go on"]))
def test_a_whole_copy_repairs_any_damage_to_the_other(at, bit, kind):
    damaged = {
        "flip": flipped(WHOLE, at, bit),
        "cut": WHOLE[:at],
        "cut and go on": WHOLE[: min(at, WHOLE.index(LINES[-1]))] + LINES[-1],
    }[kind]
    sides = History.parse(WHOLE), History.parse(damaged)
    for theirs, ours in (sides, sides[::-1]):
        assert theirs.merge(ours).to_bytes() == WHOLE
        assert not theirs.has_parted_from(ours)


@settings(derandomize=True, deadline=None)
@given(st.integers(0, 9), st.integers(0, 9))
def test_copies_that_are_damaged_in_different_lines_repair_each_other(one, other):
    theirs, ours = (History.parse(flipped(WHOLE, WHOLE.index(LINES[n]) + 9)) for n in (one, other))
    merged = theirs.merge(ours)
    if one != other:
        assert merged.to_bytes() == WHOLE
    else:  # the start must stop and name it, unless it is the last
        assert [n for n, kept in enumerate(merged.lines) if not kept.entry] == [one] * (one < 9)


def test_two_trainers_that_went_on_from_one_place_have_parted():
    theirs, ours = WHOLE + line(10, "start"), WHOLE + line(11)
    assert History.parse(theirs).has_parted_from(History.parse(ours))
    assert History.parse(ours).has_parted_from(History.parse(theirs))
