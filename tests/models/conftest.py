import pytest

from tests.models.spy import RouterLog


@pytest.fixture
def routers(tmp_path):
    """Records this process's routers, and those of a server that is started with `command=routers.command()`."""
    with RouterLog(tmp_path / "routers.log").recording() as log:
        yield log
