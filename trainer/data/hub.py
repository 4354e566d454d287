"""Load a data set from the hub. A pinned commit is copied once, and read from that copy ever after.

`datasets` asks the hub at every load, and on any error takes its newest cached revision, whichever that is.
"""

import os
import shutil
import uuid
from pathlib import Path
from typing import Any

from trainer.data.notices import notify
from trainer.errors import InputError, first_line
from trainer.spec.inputs import hash_json
from trainer.spec.masking import WITHHELD
from trainer.spec.sources import HubData


def load(source: HubData) -> Any:
    """Return the source's `datasets.Dataset`. If its revision is a commit, the rows are that commit's."""
    import datasets  # it takes seconds to import

    datasets.disable_progress_bars()
    name = f"{source.dataset.replace('/', '--')}-{hash_json(source.model_dump())[:32]}"
    copy = Path(datasets.config.HF_DATASETS_CACHE).expanduser() / "rlk" / name
    try:
        if not copy.is_dir():
            table = _from_the_library(source)
            if not source.is_pinned or not len(table):
                return table
            _save(table, copy)
        return datasets.Dataset.load_from_disk(str(copy), keep_in_memory=False)
    except Exception as error:  # its own, the hub's, or its HTTP client's
        raise InputError(f"cannot load the data set {source}: {' '.join(str(error).split()):.400}") from None


def _from_the_library(source: HubData, *, may_repeat: bool = True) -> Any:
    import datasets
    import huggingface_hub
    from datasets.packaged_modules.cache.cache import Cache

    token = WITHHELD.get("HF_TOKEN") or WITHHELD.get("HUGGING_FACE_HUB_TOKEN")  # by `rlk eval`
    builder = datasets.load_dataset_builder(
        source.dataset, source.config, revision=source.revision, token=token
    )
    if isinstance(builder, Cache) and builder.hash != source.revision:
        cause = f"the hub did not give revision {source.revision}, and the cache has {builder.hash}"
        if source.is_pinned:
            # `datasets` has swallowed the hub's error, by which the caller decides whether to try again.
            try:
                huggingface_hub.dataset_info(source.dataset, revision=source.revision, token=token)
            except Exception as error:  # the hub's, or its HTTP client's
                raise InputError(f"{cause}: {first_line(error)}") from error
            if may_repeat:
                return _from_the_library(source, may_repeat=False)
            raise InputError(cause)
        notify(f"{source}: {cause}, which is read in its place")  # a check may, but training is at a commit
    builder.download_and_prepare()
    return builder.as_dataset(source.split)


def _save(table: Any, copy: Path) -> None:
    partial = copy.with_name(f".{copy.name}.{uuid.uuid4().hex[:8]}")
    try:
        table.save_to_disk(str(partial))
        for file in partial.iterdir():
            with file.open("rb") as written:
                os.fsync(written)
        partial.rename(copy)
    except OSError:
        if not copy.is_dir():  # another run on the same volume may have been quicker
            raise
    finally:
        shutil.rmtree(partial, ignore_errors=True)
