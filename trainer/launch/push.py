"""Upload an export to a repository on the Hugging Face hub."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import HfApi
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id

from trainer.errors import InputError, RlkError, first_line

# transformers prefers one whole file of weights to an index of several, so an earlier push's must not stay.
_REPLACED = ["model*.safetensors*", "adapter/*"]


def create_repository(name: str, *, public: bool) -> str:
    """Create a model's repository unless it exists, and return its name with its owner's."""
    with _naming_errors(name):
        validate_repo_id(name)
        repository = HfApi().create_repo(name, private=not public, exist_ok=True).repo_id
        is_private = HfApi().model_info(repository).private
    if not (is_private or public):
        raise InputError(
            f"--push: {repository} is public, so anyone could read the model and the job in its card; "
            "add --public, or name another repository"
        )
    if is_private and public:
        raise InputError(f"--public: {repository} exists and is private; make it public on the hub first")
    return repository


def push(folder: Path, repository: str, message: str) -> str:
    """Upload a folder as one commit, and return that commit's id."""
    with _naming_errors(repository):
        commit = HfApi().upload_folder(
            repo_id=repository, folder_path=folder, commit_message=message, delete_patterns=_REPLACED
        )
    return commit.oid


@contextmanager
def _naming_errors(name: str) -> Iterator[None]:
    try:
        yield
    except HFValidationError:
        raise InputError(f"--push: '{name}' cannot name a repository; write it as OWNER/NAME") from None
    except Exception as error:  # the hub's, or its HTTP client's
        if getattr(getattr(error, "response", None), "status_code", None) in (401, 403):
            raise InputError(
                f"--push: the hub refuses to write {name}; set HF_TOKEN, or run `hf auth login`"
            ) from None
        raise RlkError(f"--push: cannot upload to {name}: {first_line(error)}") from None
