import pytest

from tests.support import tiny, tiny_images


@pytest.fixture(scope="session")
def home(tmp_path_factory, tiny_models):
    project = tiny.write_project(tmp_path_factory.mktemp("conformance") / "project", tiny_models)
    return tiny_images.write_inputs(project)
