import contextlib

import pytest

from rampgate.store.store import Store


@pytest.fixture
def store(tmp_path):
    with contextlib.closing(Store(f"sqlite:///{tmp_path}/rampgate.db")) as opened:
        yield opened
