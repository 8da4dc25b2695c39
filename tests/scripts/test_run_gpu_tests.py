import pytest
import run_gpu_tests
from run_gpu_tests import NEED_QUIET, TESTS, gpu_test_files


def test_no_file_with_a_gpu_test_is_passed_over(request):
    marked = {item.path for item in request.session.items if item.get_closest_marker("gpu")}
    assert marked <= set(gpu_test_files())
    assert all((TESTS / place).exists() for place in NEED_QUIET)


@pytest.mark.parametrize(
    "statuses, status", [((0, 0), 0), ((1, 0), 1), ((0, -9), -9), ((5, 0), 0), ((5, 5), 5)]
)
def test_each_file_runs_once_and_either_round_can_fail(statuses, status, monkeypatch):
    rounds, card = [], type("Card", (), {"total_memory": 9 << 30})

    def run(files, processes, options):
        assert processes <= 2 and options == ["-x"]
        rounds.append(files)
        return statuses[len(rounds) - 1]

    monkeypatch.setattr(run_gpu_tests, "why_no_gpu", lambda: None)
    monkeypatch.setattr(run_gpu_tests, "run", run)
    monkeypatch.setattr("torch.cuda.get_device_properties", lambda _: card)
    assert run_gpu_tests.main(["-x"]) == status
    assert all(rounds) and sorted(rounds[0] + rounds[1]) == sorted(gpu_test_files())
