import pytest

from support.dtwsr import write_test_images


@pytest.fixture
def photos(tmp_path):
    return write_test_images(tmp_path / "photos")
