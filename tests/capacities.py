from inspan.core.protocol.pools import Capacity, Full, Pool, State, Window


def make_capacity(
    length, seqs, step_tokens, page_size, pages, window=0, window_pages=0, states=0, **rest
):
    pools = [Pool(Full(), pages)]
    pools += [Pool(Window(window), window_pages)] * bool(window)
    pools += [Pool(State(), states)] * bool(states)
    return Capacity(length, seqs, step_tokens, page_size, pools=tuple(pools), **rest)
