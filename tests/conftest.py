import os

import pytest

from tests.support import TIERS, some_gpu


@pytest.fixture(params=TIERS)
def tier(request):
    return request.param


@pytest.fixture
def gpu():
    with some_gpu():
        yield


@pytest.fixture(scope="session", autouse=True)
def _private_disk_cache(tmp_path_factory):
    os.environ["CUONNX_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
