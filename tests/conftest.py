import os
from contextlib import nullcontext
from pathlib import Path

import pytest

os.environ.setdefault("OMP_NUM_THREADS", "1")  # tiny models gain nothing from threads, and tests run side by side
TESTS = Path(__file__).parent


@pytest.fixture(autouse=True)
def _quick_grading(request):
    import quick_grading

    with nullcontext() if "tasks" in request.path.relative_to(TESTS).parts else quick_grading.in_this_process():
        yield


@pytest.fixture(scope="session")
def shared():
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not (folder / "data").is_dir():
        pytest.skip("the shared data is absent")
    return folder


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a tiny random Llama whose tokens are digits and a few words; see tiny.py."""
    import tiny

    return str(tiny.save_model(tmp_path_factory.mktemp("tiny") / "model"))


@pytest.fixture(scope="session")
def tiny_data(tmp_path_factory):
    """Ten problems that the tiny model gets right by chance now and then."""
    import tiny

    return str(tiny.save_problems(tmp_path_factory.mktemp("tiny") / "problems.jsonl"))


@pytest.fixture
def cli(capsys):
    """Run a command in this process; returns its exit code, stdout and stderr."""
    from stridewise.cli.main import main

    def run(*arguments):
        with pytest.raises(SystemExit) as ended:
            main([str(argument) for argument in arguments])
        return (ended.value.code or 0, *capsys.readouterr())

    return run
