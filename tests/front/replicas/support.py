from inspan.core.protocol.request import Request, Sampling
from inspan.front.requests.admission import CheckedJob
from inspan.front.requests.params import SamplingParams
from inspan.front.requests.prompts import Job

LENGTH = 6


def add(dispatcher, prompt=(1,) * 40, **fields):
    """Ids count from 0. The request stays open for as long as the dispatcher lives."""
    request = Request(0, list(prompt), LENGTH, Sampling(), **fields)
    block = dispatcher.generate([CheckedJob(Job(SamplingParams()), [request])], None, False)
    vars(dispatcher).setdefault("blocks", []).append(block)
    return block.__enter__()
