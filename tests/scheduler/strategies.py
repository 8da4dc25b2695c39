"""Tiny caches, and requests that share prefixes."""

from hypothesis import strategies as st
from msgspec.structs import asdict

from inspan.core.protocol.pools import Capacity, Full, Pool, State, StepLimits, Window
from inspan.scheduler.sizing import least_window_pages
from inspan.scheduler.states import UNSETTLED_TOKENS
from tests.scheduler.mock_worker import VOCABULARY
from tests.scheduler.simulation import make_image, make_request

TOKENS = st.integers(0, VOCABULARY - 1)
LARGEST_IMAGE = 5


@st.composite
def capacities(draw):
    page_size = draw(st.sampled_from([2, 1, 4]))
    has_state = draw(st.booleans())
    length = draw(st.integers(6, 20)) + has_state * UNSETTLED_TOKENS
    seqs = draw(st.sampled_from([4, 6, 2, 1]))
    whole_image = draw(st.sampled_from([0, 0, LARGEST_IMAGE]))
    step_tokens = max(draw(st.sampled_from([5, 3, 32, 2, 1])), whole_image)
    limits = StepLimits(length, seqs, step_tokens, page_size, whole_image)
    pools = [Pool(Full(), -(-length // page_size) + draw(st.sampled_from([0, 1, 3, 8])))]
    spare = st.sampled_from([0, 1, 4, 20])
    for window in map(Window, draw(st.sampled_from([[], [], [], [1], [3], [4], [6], [2, 5]]))):
        pools.append(Pool(window, least_window_pages(window, limits) + draw(spare)))
    if has_state:
        pools.append(Pool(State(), seqs + draw(spare)))
    ample = {"ample_tokens": draw(st.sampled_from([0, 1, 3]))}
    return Capacity(**asdict(limits) | ample, pools=tuple(pools))


@st.composite
def stems_of(draw, length):
    """Tokens that prompts begin with, and the start and length of each image among them."""
    spans, end = [], 0
    for gap, size in draw(st.lists(st.tuples(TOKENS, st.integers(1, LARGEST_IMAGE)), max_size=3)):
        spans.append((end + gap, size))
        end += gap + size
    return draw(st.lists(TOKENS, min_size=length, max_size=length)), spans


@st.composite
def requests(draw, request_id, stems, length):
    stem, spans = draw(st.sampled_from(stems))
    stem = stem[: length - draw(st.integers(0, length))]
    prompt = (stem + draw(st.lists(TOKENS, min_size=0 if stem else 1, max_size=3)))[: length - 1]
    content = draw(st.sampled_from(["cat", "cat", "dog"]))
    room = length - len(prompt)
    return make_request(
        request_id,
        prompt,
        max_tokens=draw(st.just(room) | st.integers(1, room)),
        stop_tokens=draw(st.sampled_from([(), (), (0,)])),
        flavour=draw(st.integers(0, 1)),
        prompt_logprobs=draw(st.sampled_from([None, None, 0])),
        priority=draw(st.sampled_from([0, 0, 0, -1, 1])),
        images=tuple(make_image(*span, content) for span in spans if sum(span) <= len(prompt)),
    )
