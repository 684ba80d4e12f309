import shutil

import pytest

from container import Image


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    root = tmp_path_factory.mktemp("image")
    yield Image(root)
    shutil.rmtree(root)
