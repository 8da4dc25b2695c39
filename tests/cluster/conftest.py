import contextlib
import importlib.metadata
import importlib.util

import pytest

from tests.cluster.hosts import Network, why_no_hosts
from tests.cluster.puppet import Puppet


@pytest.fixture(scope="package")
def network():
    """Two hosts of one name, in a Ray cluster with a CPU each, and a third outside it."""
    if reason := why_no_hosts():
        pytest.skip(reason)
    if not importlib.util.find_spec("ray"):
        pytest.skip("needs the extra `ray`")
    if not importlib.metadata.version("ray").startswith("2.61."):
        pytest.skip("Ray's calls to the outside are known to be off only in 2.61")
    with contextlib.closing(Network(3, "twin")) as network:
        for host in network.hosts[:2]:
            host.start_ray()
        yield network


@pytest.fixture
def engine_on():
    with contextlib.ExitStack() as puppets:
        yield lambda host, **env: puppets.enter_context(contextlib.closing(Puppet(host, env)))
