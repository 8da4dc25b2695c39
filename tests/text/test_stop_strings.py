import cProfile

from hypothesis import given, settings
from hypothesis import strategies as st

from inspan.text.stop_strings import StopStrings

quick = settings(max_examples=300, derandomize=True, deadline=None, database=None)
some_pieces = st.lists(st.text("abé", max_size=4), max_size=10)
some_stops = st.lists(st.text("abé", min_size=1, max_size=4), min_size=1, max_size=3)


def cut_at_first_stop(text, stops, keep_stop):
    for end in range(len(text) + 1):
        if found := [stop for stop in stops if text[:end].endswith(stop)]:
            stop = max(found, key=len)
            return text[: end if keep_stop else end - len(stop)], stop
    return text, None


@quick
@given(some_pieces, some_stops, st.booleans())
def test_the_result_does_not_depend_on_where_pieces_end(pieces, stops, keep_stop):
    cutter, sent = StopStrings(stops, keep_stop), ""
    for piece in pieces:
        sent += cutter.push(piece)
        if cutter.matched:
            break
    sent += cutter.finish()
    assert (sent, cutter.matched) == cut_at_first_stop("".join(pieces), stops, keep_stop)


@quick
@given(some_pieces, some_stops)
def test_only_what_could_begin_a_stop_is_held(pieces, stops):
    cutter = StopStrings(stops, keep_stop=False)
    sent = "".join(cutter.push(piece, may_stop=False) for piece in pieces)
    held = cutter.finish()
    assert sent + held == "".join(pieces)
    assert any(stop.startswith(held) for stop in stops)


def test_a_stop_that_ended_too_early_does_not_count_later():
    cutter = StopStrings(["ab", "abcd"], keep_stop=False)
    assert cutter.push("ab", may_stop=False) + cutter.push("cx") == "abcx"
    assert cutter.matched is None


def test_long_stops_that_the_text_keeps_beginning_cost_a_few_calls_a_character():
    stops = ["=" * 2000 + f"{number:x>2096}" for number in range(256)]
    cutters, profile = [StopStrings(stops, keep_stop=False) for _ in range(32)], cProfile.Profile()
    pieces = ["=" * 2000, *"=" * 10, stops[7][2000:]]
    for cutter in cutters:
        assert "".join(profile.runcall(cutter.push, piece) for piece in pieces) == "=" * 10
        assert cutter.matched == stops[7]
        # The first pays for what the rest share.
        calls = sum(entry.callcount for entry in profile.getstats())
        assert calls < (20 if cutter is cutters[0] else 3) * len("".join(pieces))
        profile.clear()
