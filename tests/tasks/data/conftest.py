import json

import pytest

from stridewise.tasks.data.problems import DataSettings, load_problems


@pytest.fixture
def save(tmp_path):
    """Write bytes, text, or a list of records as JSON Lines; returns the path as text."""

    def write(name, content):
        if isinstance(content, list):
            content = "".join(json.dumps(record) + "\n" for record in content)
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(path)

    return write


@pytest.fixture
def load():
    def problems(source, held_out=False, need_answers=True, **settings):
        return load_problems(str(source), DataSettings(**settings), held_out, need_answers).problems

    return problems


@pytest.fixture
def pairs(load):
    return lambda source, **settings: [(p.question, p.answer) for p in load(source, **settings)]
