"""The layouts that `doctor` advises for machines that we lack."""

import pytest

from inspan.cli import serve
from inspan.cli.doctor.layout import Host, advise_flags
from inspan.cli.doctor.model import ModelFacts
from inspan.cli.parser import Parser
from inspan.diagnosis.probe_messages import Gpu

GIB = 1 << 30
RAY = " --distributed-executor-backend ray"
NEW, SMALL = Gpu("4090", "sm_89", 24 * GIB), Gpu("4070", "sm_89", 12 * GIB)
OLD, RADEON = Gpu("2080 Ti", "sm_75", 11 * GIB), Gpu("7900 XTX", "gfx1100", 24 * GIB)
DISPLAY = Gpu("Raphael", "gfx1036", 32 * GIB)


def dense(gib):
    return ModelFacts("native", int(gib * GIB))


@pytest.mark.parametrize(
    ("model", "hosts", "expected"),
    [
        (dense(15), [Host([NEW, SMALL])], ""),
        (dense(15), [Host([SMALL, NEW])], "--device-ids 1"),
        (dense(15), [Host([DISPLAY, RADEON])], "--device-ids 1"),
        (dense(5), [Host([SMALL, NEW])], "-dp 2"),
        (dense(25), [Host([SMALL, NEW])], "-tp 2"),
        (dense(25), [Host([NEW, SMALL, NEW])], "-tp 2 --device-ids 0,2"),
        (dense(25), [Host([NEW, OLD])], "-pp 2"),
        (dense(40), [Host([NEW, SMALL])], "-pp 3 --cpu-stages 1"),
        (ModelFacts("native", 60 * GIB, has_experts=True), [Host([NEW])], ""),
        (ModelFacts("native", 15 * GIB, takes_stages=False), [Host([SMALL])], ""),
        (ModelFacts("native", 25 * GIB, takes_stages=False), [Host([NEW, OLD])], "-tp 2"),
        (ModelFacts("transformers", 15 * GIB), [Host([SMALL, NEW])], "--device-ids 1"),
        (dense(30), [Host([NEW]), Host([NEW])], "-pp 2" + RAY),
        (dense(30), [Host([NEW], True), Host([NEW], True)], "-tp 2" + RAY),
        (dense(30), [Host([NEW], True), Host([RADEON], True)], "-pp 2" + RAY),
        (dense(30), [Host([NEW]), Host([])], "-pp 2 --cpu-stages 1" + RAY),
        (dense(15), [Host([]), Host([])], "-tp 2" + RAY),
        (dense(0.3), [Host([]), Host([])], ""),
    ],
)
def test_the_advice_is_a_command_that_serve_takes(model, hosts, expected):
    flags = advise_flags(model, hosts)
    assert " ".join(flags) == expected
    serve.add_arguments(parser := Parser(prog="inspan serve"))
    serve.configure(serve.read_flags(parser.parse(["m", *flags])))
