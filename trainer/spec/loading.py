"""Turn a template's name or a job file, with overrides, into a validated job with absolute paths."""

import copy
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import count, product
from pathlib import Path
from typing import Any

from trainer.assets import JOBS, RECIPES
from trainer.errors import InputError, suggest
from trainer.spec import refs, yaml_io
from trainer.spec.fields import RLOO_VARIANTS, FileRef, ModelRef, Ref, map_refs, replace, walk
from trainer.spec.job import Job
from trainer.spec.layers import overlay, parse_override, validate
from trainer.spec.yaml_io import Document, Key, Place, dotted

Schemas = Mapping[str, type[Job]]


def templates() -> dict[str, Path]:
    """Return the small jobs that come with their data, by name."""
    return _jobs_in(JOBS)


def recipes() -> dict[str, Path]:
    """Return the jobs at a published experiment's size, by name."""
    return _jobs_in(RECIPES)


def named_jobs() -> dict[str, Path]:
    """Return every job that a name stands for: the templates, and then the recipes."""
    return templates() | recipes()


def _jobs_in(folder: Path) -> dict[str, Path]:
    return {path.stem: path for path in sorted(folder.glob("*.yaml"), key=lambda path: path.stem)}


def load(source: str | Path, overrides: Sequence[str], schemas: Schemas) -> Job:
    """Read a job file or a template, apply the overrides, and return the validated job."""
    return resolve(read(source), overrides, schemas)


def read(source: str | Path) -> Document:
    """Return the settings of a job file or a template, with `extends` and `first` expanded."""
    return _read(_find(str(source), Path(), ""), ())


def from_dict(value: dict[str, Any], label: str, folder: Path) -> Document:
    """Return a document for a job that is stored outside a job file, as in a lock."""
    # Every key has the place, or an override would lend its own folder to the paths beside it.
    return Document(value, dict.fromkeys(_keys_in(value), Place(label, folder)))


def _keys_in(value: Any, key: Key = ()) -> list[Key]:
    children = value.items() if isinstance(value, dict) else ()
    return [key, *(each for name, child in children for each in _keys_in(child, (*key, name)))]


def resolve(
    document: Document, overrides: Sequence[str], schemas: Schemas, *, only: tuple[str, ...] = ("",)
) -> Job:
    """Apply the overrides, and return the validated job with the paths of its inputs made absolute.

    Only the inputs of settings whose dotted names start with an entry of `only` are looked for.
    """
    for override in overrides:
        key, value = parse_override(override)
        key = _by_nesting(key, document, value.place_of(()))
        if key[-1] == "first" and value.value is not None:
            overlay(document, Document(None, value.places), key)
            value = _expand_first(value, ())
        overlay(document, value, key)
    job = _validate(document, schemas, ())

    def absolute(key: Key, ref: Ref) -> str:
        if not dotted(key).startswith(only):
            return ref
        place = document.place_of(key)
        try:
            return refs.locate(ref, _folder_of(document, key, ref))
        except InputError as error:
            remedy = ". `rlk data JOB` downloads a recipe's data" if place.folder == RECIPES else ""
            raise InputError(f"{place}: {dotted(key)}: {error}{remedy}") from None

    job = _with_adapters_base(map_refs(job, absolute), document, only)
    job._cluster_overrides = tuple(each for each in overrides if each.startswith(("cluster.", "cluster=")))
    return job


def data_paths(source: str | Path, overrides: Sequence[str], schemas: Schemas) -> list[Path]:
    """Return where a job's stages look for their data on this machine, whether or not it is there."""
    document = read(source)
    named = (
        _folder_of(document, key, ref) / Path(ref).expanduser()
        for key, ref in walk(resolve(document, overrides, schemas, only=()))
        if isinstance(ref, FileRef) and "data" in key and not refs.is_remote(ref)
    )
    return list(dict.fromkeys(Path(os.path.abspath(path)) for path in named))


def _folder_of(document: Document, key: Key, ref: Ref) -> Path:
    """Return the folder that a path is relative to, which is that of the file that gives it.

    A recipe's data is no part of the package. It lies beside the user's job file, or in the current folder.
    """
    folder, outermost = document.place_of(key).folder, document.place_of(()).folder
    if folder != RECIPES or refs.exists(folder / refs.split(ref)[0]):
        return folder
    return Path.cwd() if outermost == RECIPES else outermost


def _by_nesting(key: Key, document: Document, place: Place) -> Key:
    """Turn `first.0.seed`, a key of a stage by its place in a list, into `first.first.seed` or the like."""
    if key[0] != "first" or not key[1:] or isinstance(key[1], str):
        return key
    if key[1] >= (earlier := _depth(document)):
        raise InputError(f"{place}: first has no item {key[1]}")
    return (*["first"] * (earlier - key[1]), *key[2:])


def _depth(document: Document) -> int:
    """Return the number of stages before the document's own."""
    return next(n for n in count() if not isinstance(_given(document, ("first",) * (n + 1)), dict))


def _with_adapters_base(job: Job, document: Document, only: tuple[str, ...]) -> Job:
    """Name the base of an adapter's folder in the job, so that it is hashed, pinned and carried too."""
    key, model = (*["first"] * (len(job.stages()) - 1), "model"), job.stages()[0].model
    folder = refs.local_path(model.name) if model.name and dotted((*key, "name")).startswith(only) else None
    if folder is None or "base" not in type(model).model_fields:
        return job
    given = dict(model)
    if given["base"] and not refs.is_adapter(folder):
        raise InputError(
            f"{document.place_of((*key, 'base'))}: model.base has no effect, since {folder} holds no adapter"
        )
    if given["base"] or not refs.is_adapter(folder):
        return job
    base, revision = refs.base_of(folder)
    job = replace(job, (*key, "base"), ModelRef(base))
    return replace(job, (*key, "base_revision"), revision) if given["base_revision"] == "main" else job


def _find(name: str, folder: Path, where: str, naming: Path | None = None) -> Path:
    path = folder / Path(name).expanduser()
    if path.is_file() and path.resolve() != naming:
        return path
    if name in named_jobs():
        return named_jobs()[name]
    if path.suffix or "/" in name:
        raise InputError(f"{where}{path}: no such job file")
    raise InputError(f"{where}no template or file is called '{name}'; {suggest(name, named_jobs())}")


def _read(path: Path, reading: tuple[Path, ...]) -> Document:
    if path.resolve() in reading:
        circle = " -> ".join(file.name for file in (*reading, path))
        raise InputError(f"{path}: job files name each other in a circle: {circle}")
    document = yaml_io.read(path)
    if not isinstance(document.value, dict):
        raise InputError(f"{path}:1: a job file is a mapping of keys to values, such as `extends: rloo`")
    return _expand(document, (*reading, path.resolve()))


def _expand(document: Document, reading: tuple[Path, ...]) -> Document:
    """Replace `extends`, and a `first` given by name, with the jobs that they stand for."""
    place = document.place_of(("extends",))
    own = dict(document.value) if isinstance(document.value, dict) else {"extends": document.value}
    parent = own.pop("extends", None)
    if not isinstance(parent, str | None):
        raise InputError(f"{place}: expected the name of a template or the path of a job file")
    expanded = Document({}, {(): place})
    if parent is not None:
        expanded = _read(_find(parent, place.folder, f"{place}: ", *reading[-1:]), reading)
    first = own.get("first")
    if isinstance(first, str | list) or (isinstance(first, dict) and "extends" in first):
        overlay(expanded, Document(own | {"first": None}, document.places))
        overlay(expanded, _expand_first(document.section("first"), reading), ("first",))
    else:
        overlay(expanded, Document(own, document.places))
    return expanded


def _expand_first(document: Document, reading: tuple[Path, ...]) -> Document:
    """Expand the value of `first`. In a list of jobs, each becomes the `first` of the next."""
    if not isinstance(document.value, list):
        return _expand(document, reading)
    chain = Document(None, {(): document.place_of(())})
    for number in range(len(document.value)):
        stage = _expand(document.section(number), reading)
        if number and stage.value.get("first"):
            raise InputError(
                f"{document.place_of((number,))}: this stage has a `first` of its own, which only the list's "
                "opening stage may have; give it `first: null`"
            )
        if number:
            overlay(stage, chain, ("first",))
        chain = stage
    return chain


def _validate(document: Document, schemas: Schemas, prefix: Key) -> Job:
    method = document.value.get("method")
    if method in RLOO_VARIANTS and method not in schemas:
        method = _as_variant_of_rloo(document, method)
    if not isinstance(method, str) or method not in schemas:
        cause = "is required" if method is None else f"unknown method '{method}'"
        where = f"{document.place_of(('method',))}: {dotted((*prefix, 'method'))}"
        plugin = "" if method is None else " (a plug-in's method needs its package installed here)"
        raise InputError(f"{where}: {cause}; {suggest(str(method), schemas)}{plugin}")
    version = document.value.get("format", 1)
    if isinstance(version, int) and version > 1:
        raise InputError(f"{document.place_of(('format',))}: format {version} needs a newer rlk")
    value = document.value
    if isinstance(value.get("first"), dict):
        stages = [("first",) * depth for depth in range(_depth(document))]
        for stage in (*reversed(stages), *stages):  # up and down, so that a model reaches every stage
            _share_model_with_first(document, stage)
        for stage, name in product(stages, ("base", "base_revision")):
            _share_with_first(document, ("model", name), stage)
        for key in (("train", "exact"), *schemas[method].shares_with_first, *_model_keys(document, schemas)):
            _share_with_first(document, key)
        value = document.value | {"first": _validate(document.section("first"), schemas, (*prefix, "first"))}
    return validate(schemas[method], Document(value, document.places), prefix)


def _as_variant_of_rloo(document: Document, name: str) -> str:
    """Rewrite `method: grpo` and its like as the method and the variant that they stand for."""
    key, place = ("algorithm", "variant"), document.place_of(("method",))
    if _given(document, key) not in (None, name) and _is_the_users(document, key):
        raise InputError(
            f"{place}: method: {name} is rloo with algorithm.variant: {name}, but "
            f"{document.place_of(key)} asks for {_given(document, key)}; give one of the two"
        )
    overlay(document, Document(name, {(): place}), key)
    overlay(document, Document("rloo", {(): place}), ("method",))
    return "rloo"


def _given(document: Document, key: Key) -> Any:
    value = document.value
    for part in key:
        value = value.get(part) if isinstance(value, dict) else None
    return value


def _is_the_users(document: Document, key: Key) -> bool:
    """Return whether a setting is given, even as null, by something other than a template or a recipe."""
    section = _given(document, key[:-1])
    is_given = isinstance(section, dict) and key[-1] in section
    return is_given and document.place_of(key).folder not in (JOBS, RECIPES)


def _model_keys(document: Document, schemas: Schemas) -> list[Key]:
    """Return the settings of a stage's `model` that the stage before it can take too."""
    method, model = str(_given(document, ("first", "method"))), document.value.get("model")
    schema = schemas.get("rloo" if method in RLOO_VARIANTS and method not in schemas else method)
    if schema is None or not isinstance(model, dict):
        return []  # validation says what is wrong
    return [
        ("model", name)
        for name, value in model.items()
        # A revision belongs to the teacher or tokenizer beside it.
        if not _is_the_users(document, ("first", "model", str(name).removesuffix("_revision")))
        and schema.takes_model_setting(name, value)
    ]


def _share_with_first(document: Document, key: Key, stage: Key = ()) -> None:
    key, inner = (*stage, *key), (*stage, "first", *key)
    if _is_the_users(document, key) and not _is_the_users(document, inner):
        overlay(document, Document(copy.deepcopy(_given(document, key)), {(): document.place_of(key)}), inner)


def _share_model_with_first(document: Document, stage: Key) -> None:
    """Give a stage and the one before it the same model, preferring the user's choice to a template's."""
    own, inner = (*stage, "model", "name"), (*stage, "first", "model", "name")

    given = partial(_given, document)

    def chosen(key: Key) -> bool:
        return given(key) is not None and _is_the_users(document, key)

    if chosen(own) and chosen(inner) and given(own) != given(inner):
        raise InputError(
            f"{document.place_of(own)}: model.name: this job trains the export of its `first` job, which "
            f"starts from {given(inner)} ({document.place_of(inner)}); name the model in one place"
        )
    source, target = (inner, own) if given(inner) and not chosen(own) else (own, inner)
    if given(source) is not None and not (chosen(own) and chosen(inner)):
        for name, default in (("name", None), ("revision", "main")):
            value = given((*source[:-1], name)) or default
            overlay(document, Document(value, {(): document.place_of(source)}), (*target[:-1], name))


def copy_template(name: str, target: Path) -> list[Path]:
    """Copy a template and the folders that it names, and return the new files. Nothing is overwritten."""
    if name not in named_jobs():
        raise InputError(f"no template is called '{name}'; {suggest(name, named_jobs())}")
    source = named_jobs()[name]
    text = source.read_text()
    copies = {target: source}
    for folder in sorted(path for path in JOBS.iterdir() if path.is_dir()):
        # A recipe names a template's folder as ../NAME/, and its copy has that folder beside it.
        text, named = re.subn(rf"(?<=[\s\[{{])(?:\.\./)?(?={re.escape(folder.name)}/)", "", text)
        if named:
            copies |= {target.parent / file.relative_to(JOBS): file for file in refs.files_under(folder)}
    for written, original in copies.items():
        if written.exists() and (written == target or written.read_bytes() != original.read_bytes()):
            raise InputError(
                f"{written} exists already; move it, or name another file: rlk init {name} FOLDER/job.yaml"
            )
    for written, original in copies.items():
        written.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(original, written)
    target.write_text(text)
    return list(copies)
