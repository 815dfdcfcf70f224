"""Upload an export to a repository of the Hugging Face Hub, in one commit.

The token is that of `hf auth login` or `HF_TOKEN`. An existing repository never changes its visibility, and a README
that someone has edited there stays. After a failed upload, the same command uploads the export that it left.
"""

import hashlib
import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, ModelInfo, get_token
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, RepositoryNotFoundError
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from stridewise.jobs.publishing.names import cached_id, without_paths
from stridewise.runs.bases import INNER_BASE
from stridewise.runs.checksums import CHECKSUMS
from stridewise.runs.folder import STAMP
from stridewise.runs.model_card import NEW_CARD, README, is_unedited
from stridewise.utils import console, files
from stridewise.utils.errors import InputError, RunError, brief, quoted

_ADAPTER_CONFIG = "adapter_config.json"
_WEIGHTS = (".safetensors", ".bin", ".gguf", ".pt")
_LOG_IN = "Run `hf auth login` or set HF_TOKEN, with a token that may write."


class Repository:
    """A model's repository. What would stop an upload is found when this is made, before the export is written."""

    def __init__(self, name: str, public: bool) -> None:
        try:
            validate_repo_id(name)
        except HFValidationError:
            raise InputError(f"{quoted(str(name))} is no repository's id. Give --push REPO, as owner/name.") from None
        if not (token := get_token()):
            raise InputError(f"There is no Hugging Face token. {_LOG_IN}")
        self._api = HfApi(token=token)
        self._public = public
        with _failing_as(f"{name} cannot be reached", "Nothing was exported."):
            user = self._api.whoami()["name"]
            self.name = name if "/" in name else f"{user}/{name}"
            self._checked_state()

    def upload(self, folder: Path, message: str) -> None:
        """Upload the files that the export wrote, and its README. Any others in the folder stay here."""
        contents = _public_files(folder)
        intact = f"The export in {folder} is whole, and the same command tries again."
        with _failing_as(f"The upload to {self.name} failed", intact), tempfile.TemporaryDirectory() as scratch:
            address = self._api.create_repo(self.name, private=not self._public, exist_ok=True)
            state = self._checked_state()
            assert state
            present = _files_in(state)

            def fetched(name: str) -> Path:
                return Path(self._api.hf_hub_download(self.name, name, revision=state.sha, cache_dir=scratch))

            if README in present and README in contents:
                theirs = fetched(README)
                if not is_unedited(theirs) and theirs.read_bytes() != (folder / README).read_bytes():
                    contents[NEW_CARD] = contents.pop(README)
                    console.warn(f"The {README} of {self.name} has been edited, so it stays. Yours is its {NEW_CARD}.")
            # Files of an earlier export, such as further shards or an adapter, would be loaded with this one.
            earlier = set(files.read_json(fetched(CHECKSUMS))) if CHECKSUMS in present else set()
            stale = sorted((earlier & present) - contents.keys())
            self._api.create_commit(
                self.name,
                [*map(CommitOperationDelete, stale), *(CommitOperationAdd(*entry) for entry in contents.items())],
                commit_message=message,
                parent_commit=state.sha,
            )
        if self._public and state.private:
            console.warn(f"{self.name} was private, and stays so. Its settings on the hub can make it public.")
        console.note(f"Uploaded to {address}, which is {'private' if state.private else 'public'}.")

    def _checked_state(self) -> ModelInfo | None:
        """Return the repository as it is, if it exists. Refuse one that is public by surprise, or has another model."""
        try:
            state = self._api.model_info(self.name)
        except RepositoryNotFoundError:
            return None
        if not (state.private or self._public):
            raise InputError(f"{self.name} exists and is public. Add --public to publish there, or name another.")
        present = _files_in(state)
        if STAMP not in present and any(name.endswith(_WEIGHTS) for name in present):
            raise InputError(f"{self.name} holds a model that Stridewise did not export. Name another repository.")
        return state


def _files_in(state: ModelInfo) -> set[str]:
    return {file.rfilename for file in state.siblings or ()}


@contextmanager
def _failing_as(failure: str, consequence: str) -> Iterator[None]:
    """huggingface_hub raises errors of many kinds: its own, its HTTP client's and its storage's."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        if isinstance(error, HfHubHTTPError) and error.response.status_code in (401, 403):
            raise InputError(f"{failure}, since the hub refuses the token. {_LOG_IN} {consequence}") from None
        raise RunError(f"{failure}: {brief(error).rstrip('.')}. {consequence}") from None


def _public_files(folder: Path) -> dict[str, Path | bytes]:
    """Return what is uploaded under each name. A config that holds a local path is replaced by one that does not."""
    checksums = files.read_json(folder / CHECKSUMS)
    checksums = {name: entry for name, entry in checksums.items() if (folder / name).is_file()}
    contents: dict[str, Path | bytes] = {name: folder / name for name in checksums}
    for name in checksums:
        if name.endswith(("config.json", STAMP)):
            config = files.read_json(folder / name)
            if (public := without_paths(config)) != config:
                contents[name] = content = _as_json(public)
                checksums[name] = {"bytes": len(content), "sha256": hashlib.sha256(content).hexdigest()}
    contents[CHECKSUMS] = _as_json(checksums)
    if (folder / README).is_file():
        contents[README] = folder / README
    if _ADAPTER_CONFIG in contents:
        _warn_of_local_base(folder)
    return contents


def _warn_of_local_base(adapter: Path) -> None:
    base = files.read_json(adapter / _ADAPTER_CONFIG)["base_model_name_or_path"]
    if (adapter / INNER_BASE).is_dir():
        console.note(
            f"The adapter's base is uploaded too. Load it with subfolder='{INNER_BASE}', and the adapter on it."
        )
    elif Path(base).is_absolute() and not cached_id(base):
        console.warn(
            f"The adapter's base, {base}, is a local folder and is not uploaded. Others can use the adapter only with "
            "that model. An export without --adapter needs nothing else."
        )


def _as_json(value: object) -> bytes:
    return (json.dumps(value, indent=2) + "\n").encode()
