from tests.tasks.conftest import puppet, tag  # noqa: F401
