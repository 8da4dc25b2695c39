import pytest

from tests.diagnosis.machines import Tree


@pytest.fixture
def tree(tmp_path):
    return Tree(tmp_path)
