import pytest

import fusedmm as fm


@pytest.fixture
def read(tmp_path):
    def write_and_read(content, name="graph.txt", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return fm.read_graph(tmp_path / name, **options)

    return write_and_read
