from contextlib import closing

import psutil

from inspan.diagnosis.probing import Prober, run_probes
from tests.diagnosis.machines import causes


def test_probes_that_abort_or_hang_are_named_and_the_rest_still_run(tree):
    before = set(psutil.Process().children())
    with closing(Prober("tests.diagnosis.unruly_probes", probe_seconds=2)) as prober:
        torch = prober.start()
        results = run_probes(prober, torch, print)
    assert set(psutil.Process().children()) <= before

    aborted, hung = findings = tree.notes(torch, results).findings
    assert causes(findings) == ["gpu-arch-missing", "gpu-faulty"]
    assert "signal 6" in aborted.seen
    assert "TensileLibrary" in aborted.seen
    assert "waited 2 s for the tensor on GPU 1" in hung.seen
    copies = [each.probe.gpus for each in results if each.probe.name == "peer copy"]
    assert copies == [(0, 2), (2, 0)]
