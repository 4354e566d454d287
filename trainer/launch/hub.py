"""The Hugging Face hub: pin models and data sets to commits, download them once, and upload an export."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import httpx2
import tenacity
from huggingface_hub import (
    HfApi,
    constants,
    dataset_info,
    get_session,
    hf_hub_download,
    hf_hub_url,
    snapshot_download,
    try_to_load_from_cache,
)
from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils import build_hf_headers, disable_progress_bars, validate_repo_id

from trainer.data import hub as hub_data
from trainer.errors import InputError, RlkError, first_line
from trainer.runs import files
from trainer.spec import refs
from trainer.spec.fields import ModelRef, Section, walk
from trainer.spec.inputs import FOLDER, hash_json
from trainer.spec.job import Job
from trainer.spec.sections import ModelSettings
from trainer.spec.sources import HubData
from trainer.spec.yaml_io import dotted

_WANTED = ["*.json", "*.txt", "*.model", "*.spm", "*.tiktoken", "*.jinja", "*.safetensors"]
# These hold the same weights again, for other runtimes or in other precisions.
_COPIES = ["*/*", "consolidated*"]
_VARIANTS = ["*.fp16*", "*.bf16*", "*.non_ema*"]
_VOCABULARIES = ("tokenizer.json", "vocab*", "*.model", "*.spm", "*.tiktoken", "tekken.json")
PATIENCE_SECONDS = 300

T = TypeVar("T")
# transformers prefers one whole file of weights to an index of several, so an earlier push's must not stay.
_REPLACED = ["model*.safetensors*", "adapter/*"]


def hub_models(job: Job) -> dict[str, tuple[str, Section]]:
    """Return each hub model and the section that names it, by the dotted name of its revision."""
    found = {}
    for key, section in walk(job):
        for name, ref in section if isinstance(section, Section) else ():
            if name != "base" and isinstance(ref, ModelRef) and _is_on_the_hub(ref):
                revision = f"{name}_revision" if f"{name}_revision" in dict(section) else "revision"
                found[dotted((*key, revision))] = (str(ref), section)
    return found


def fetch(job: Job, *, quiet: bool, skip: tuple[str, ...] = ()) -> dict[str, str]:
    """Download the job's hub models and data sets, and return the commit for each one's revision.

    Settings whose dotted names start as in `skip` are left out.
    """
    if quiet:
        disable_progress_bars()
    return with_retries(partial(_fetch, job, skip))


def with_retries(call: Callable[[], T]) -> T:
    """Make a call that uses the hub, and make it again for some minutes while the hub is busy or down."""

    def say(state: tenacity.RetryCallState) -> None:
        if state.attempt_number == 1 and state.outcome and (error := state.outcome.exception()):
            print(f"warning: {error}; trying again for {PATIENCE_SECONDS} s", file=sys.stderr)

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(_may_pass),
        stop=tenacity.stop_after_delay(PATIENCE_SECONDS),
        wait=tenacity.wait_random_exponential(max=60),
        before_sleep=say,
    )
    try:
        return retrying(call)
    except tenacity.RetryError as error:  # which is no fault of the job's
        raise RlkError(first_line(error.last_attempt.exception() or error)) from None


def _may_pass(error: BaseException | None) -> bool:
    """Say whether an error came of a lost connection, a rate limit or a fault of the server."""
    if error is None:
        return False
    if isinstance(error, httpx2.HTTPError) and (response := getattr(error, "response", None)) is not None:
        return bool(response.status_code == 429 or response.status_code >= 500)
    return isinstance(error, httpx2.TransportError) or _may_pass(error.__cause__ or error.__context__)


def _fetch(job: Job, skip: tuple[str, ...]) -> dict[str, str]:
    """Make one attempt at what `fetch` does."""
    data_sets = {dotted((*key, "revision")): each for key, each in walk(job) if isinstance(each, HubData)}
    commits = {name: _commit_of(each) for name, each in data_sets.items() if not name.startswith(skip)}
    for name, revision in commits.items():
        hub_data.load(data_sets[name].model_copy(update={"revision": revision}))
    folders = {
        setting: _download(
            name,
            section,
            getattr(section, setting.rpartition(".")[2]),
            weights=not setting.endswith(".tokenizer_revision"),
        )
        for setting, (name, section) in hub_models(job).items()
        if not setting.startswith(skip)
    }
    commits |= {setting: folder.name for setting, folder in folders.items()}
    prefix, model = "first." * (len(job.stages()) - 1) + "model.", job.stages()[0].model
    if model.name and not prefix.startswith(skip):
        folder = folders.get(f"{prefix}revision") or refs.local_path(model.name)
        if commit := folder and _download_base(folder, model):
            commits[f"{prefix}base_revision"] = commit
    return commits


def read_config(model: ModelSettings) -> dict[str, Any]:
    """Return a model's config.json with the job's changes, or {} if it is out of reach."""
    stored = _stored_config(model)
    return stored and stored | model.config_changes()


def _stored_config(model: ModelSettings) -> dict[str, Any]:
    """Return a model's config.json from its folder, the cache or the hub; {} if it is out of reach."""
    if (given := dict(model)).get("base"):
        return read_config(ModelSettings(name=given["base"], revision=given["base_revision"]))
    if model.name is None or refs.is_remote(model.name) or model.name.startswith(refs.OF_STAGE):
        return {}
    if folder := refs.local_path(model.name):
        return files.read_json(folder / "config.json")
    try:
        cached = try_to_load_from_cache(model.name, "config.json", revision=model.revision)
        if isinstance(cached, str):
            return files.read_json(Path(cached))
        return _ask_briefly(model.name, "config.json", model.revision)
    except Exception:  # the hub's, or its HTTP client's
        return {}


def _ask_briefly(name: str, file: str, revision: str) -> dict[str, Any]:
    """Return a JSON file of a hub model, for which the hub gets only a few seconds."""
    url = hf_hub_url(name, file, revision=revision)
    answer = get_session().get(url, headers=build_hf_headers(), timeout=5, follow_redirects=True)
    return dict(answer.raise_for_status().json())


def fetch_tokenizer(model: ModelSettings) -> str | None:
    """Get a model's tokenizer and configuration without its weights. Return why that failed, if it did."""
    given = dict(model)
    named = [(str(model.name), model.revision), *filter(None, [model.other_tokenizer()])]
    named += [(str(given["base"]), given["base_revision"])] if given.get("base") else []
    folders = []
    for name, revision in named:
        if refs.is_remote(ModelRef(name)):
            return f"{name} is not on this machine"
        try:
            folders.append(refs.local_path(ModelRef(name)) or _small_files(name, revision, model))
        except Exception as error:  # the hub's, or its HTTP client's
            return f"the hub does not give {name} ({first_line(error)})"
    if not any(map(_has_vocabulary, folders)):
        return f"{model.name} has no tokenizer files"
    settings = (folder / name for folder in folders for name in ("config.json", "tokenizer_config.json"))
    if model.trust_remote_code and any("auto_map" in files.read_json(file) for file in settings):
        return f"{model.name} comes with code, which a check does not run"
    return None


def _small_files(name: str, revision: str, model: ModelSettings) -> Path:
    """Return the cached folder of a hub model, with all of its files but the weights."""
    cached = try_to_load_from_cache(name, "config.json", revision=revision)
    if isinstance(cached, str) and _has_vocabulary(Path(cached).parent):
        return Path(cached).parent
    _ask_briefly(name, "config.json", revision)  # a download would wait long for a hub that is out of reach
    disable_progress_bars()
    return _download(name, model, revision, weights=False)


def _has_vocabulary(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in _VOCABULARIES)


def snapshot(name: str, patterns: list[str], skipped: list[str] = _COPIES, revision: str = "main") -> Path:
    """Download the files of a hub model that match some patterns, and return the folder of their commit."""
    download = partial(snapshot_download, name, allow_patterns=patterns, ignore_patterns=skipped)
    try:
        return Path(download(revision=revision))
    except LocalEntryNotFoundError:
        # A mirror's listing can be ahead of its files. transformers asks a file for the commit, as this does.
        return Path(
            download(revision=Path(hf_hub_download(name, "config.json", revision=revision)).parent.name)
        )


def _is_on_the_hub(ref: ModelRef) -> bool:
    return not (refs.local_path(ref) or refs.is_remote(ref) or ref.startswith(refs.OF_STAGE))


def _download_base(folder: Path, model: ModelSettings) -> str | None:
    """Download the base of an adapter if it is on the hub, and return its commit if the job can pin that."""
    given = dict(model)
    if not refs.is_adapter(folder):
        if given.get("base"):
            raise InputError(f"model.base has no effect, since {model.name} is no adapter")
        return None
    name, revision = (given["base"], "main") if given.get("base") else refs.base_of(folder)
    if given.get("base_revision", "main") != "main":
        revision = given["base_revision"]
    if not _is_on_the_hub(ModelRef(name)) or name.startswith(f"{FOLDER}/"):
        return None
    commit = _download(name, model, revision).name
    return commit if "base_revision" in given else None


def _commit_of(source: HubData) -> str:
    """Return the commit that a data set's revision stands for; offline, the one that it last stood for."""
    if source.is_pinned:
        return source.revision
    note = Path(constants.HF_HOME, "rlk", f"{hash_json([source.dataset, source.revision])[:32]}.json")
    if constants.HF_HUB_OFFLINE and (known := files.read_json(note).get("commit")):
        return str(known)
    try:
        commit = str(dataset_info(source.dataset, revision=source.revision).sha)
    except Exception as error:  # the hub's, or its HTTP client's
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"cannot find the data set {source.dataset}: {cause}") from None
    with suppress(OSError):  # the cache may be read-only
        files.write_json(note, {"commit": commit}, durable=False)
    return commit


def _download(name: str, section: Any, revision: str | None = None, *, weights: bool = True) -> Path:
    """Download the files of a hub model that a job's section needs, and return their folder."""
    revision = revision or section.revision

    def download(patterns: list[str], skipped: list[str] = _COPIES) -> Path:
        return snapshot(name, patterns, skipped, revision)

    try:
        is_model = isinstance(section, ModelSettings)  # and not a reward that names one
        if is_model and (parts := section.subfolders(lambda file: download([file]) / file)):
            return download([f"{part}/{kind}" for part in parts for kind in _WANTED], _VARIANTS)
        wanted = [*_WANTED, "*.py"] if section.trust_remote_code else _WANTED
        folder = download(wanted if weights else [kind for kind in wanted if kind != "*.safetensors"])
        # Such as one for tools. The configs are named too, since the client warns if no file matches.
        download(["additional_chat_templates/*.jinja", "config.json", "adapter_config.json"], [])
        if weights and not any(folder.glob("*.safetensors")):
            # These are pickles, which are read with `weights_only`.
            download(["adapter_model.bin", getattr(section, "weights_file", "pytorch_model*.bin")])
    except GatedRepoError:
        raise InputError(f"{name} is gated: accept its terms on the hub, and provide HF_TOKEN") from None
    except RevisionNotFoundError:
        raise InputError(f"{name} has no revision '{revision}'") from None
    except RepositoryNotFoundError:
        raise InputError(
            f"'{name}' is neither a folder nor a model on the hub; a private one needs HF_TOKEN"
        ) from None
    except Exception as error:  # the hub's, its HTTP client's or the disk's
        cause = str(error).strip().partition("\n")[0]
        raise RlkError(f"cannot download {name}: {cause}") from None
    return folder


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
    """Turn the errors of an upload into rlk's own, with a remedy where there is one."""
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
