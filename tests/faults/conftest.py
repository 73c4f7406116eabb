import itertools
from contextlib import ExitStack, closing

import pytest

from tests.faults.scene import Scene


@pytest.fixture
def scene_on(tmp_path):
    """Makes a scene on a database. Ask for it last, so that it ends before its server does."""
    directories = (tmp_path / f"scene-{number}" for number in itertools.count())
    with ExitStack() as scenes:
        yield lambda database: scenes.enter_context(closing(Scene(database, next(directories))))


@pytest.fixture
def scene(database, scene_on):
    return scene_on(database)


@pytest.fixture
def postgres_scene(postgres_url, scene_on):
    return scene_on(postgres_url)


@pytest.fixture
def sqlite_scene(sqlite_path, scene_on):
    return scene_on(sqlite_path)
