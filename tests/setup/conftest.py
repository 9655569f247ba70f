from tests.tasks.conftest import puppet, tag

__all__ = ["puppet", "tag"]
