import pytest

from rtaffinity.config import load_config


@pytest.fixture
def load(tmp_path):
    def load_text(text):
        path = tmp_path / "rt.yaml"
        path.write_bytes(text.encode() if isinstance(text, str) else text)
        return load_config(path)

    return load_text
