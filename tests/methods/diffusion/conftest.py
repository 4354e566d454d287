import shutil

import pytest

from tests.support import tiny_images


@pytest.fixture(scope="session")
def image_inputs(tmp_path_factory):
    folder = tiny_images.write_inputs(tmp_path_factory.mktemp("images"))
    tiny_images.write_judges(folder / "models")
    return folder


@pytest.fixture
def project(project, image_inputs):
    return shutil.copytree(image_inputs, project, dirs_exist_ok=True)
