"""A checkpoint's manifest, and its folder. docs/checkpoints.md gives the format, which is a promise."""

import errno
import fcntl
import json
import os
import re
import stat
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from typing import Any

from tensorrelay_workers.files.errors import reading
from tensorrelay_workers.protocol.dtypes import DTYPES
from tensorrelay_workers.protocol.errors import UsageError
from tensorrelay_workers.protocol.layout import Layout, Shape

NAME = "tensorrelay-manifest.json"
FORMAT = "tensorrelay-checkpoint"
VERSION = 1
_OURS = re.compile(r"tensorrelay-([0-9a-f]{32})-[0-9]+\.(safetensors|tmp)")
"""The only files that are ever read or removed. The first group tells one save from another."""


class NoCheckpointError(UsageError, FileNotFoundError):
    """Nothing has been saved there, which a job must be able to tell from damage."""


@dataclass(frozen=True)
class Form:
    """What it takes to make a tensor's handle."""

    dtype: str
    shape: Shape
    placement: str
    """`dense`, `replicated` or `split`."""
    worker: int = 0
    axis: int = 0
    halo: int = 0


@dataclass(frozen=True)
class Shard:
    file: str
    shape: Shape
    size: int
    block_size: int
    crc32: tuple[int, ...]
    """Of each block of the file, so that a reader of a part need not read the rest."""


@dataclass(frozen=True)
class Entry:
    name: str
    form: Form
    shards: tuple[Shard, ...]

    def label(self, folder: str, shard: Shard) -> str:
        return f"tensor {self.name!r}, shard {os.path.join(folder, shard.file)}"


def file_name(save: str, number: int) -> str:
    return f"tensorrelay-{save}-{number}.safetensors"


def read(folder: str) -> list[Entry]:
    """Also checks that each shard is there, and of the right size."""
    path = os.path.join(folder, NAME)
    text = None
    with reading(path), suppress(FileNotFoundError), open(path, "rb") as stream:
        text = stream.read()
    if text is None:
        raise NoCheckpointError(f"there is no checkpoint in {folder}: it has no {NAME}")
    try:
        record = json.loads(text)
        version = record["version"]
        _require(record["format"] == FORMAT and _counts(version) and version > 0, "its format or version")
        if version > VERSION:
            raise UsageError(
                f"{path}: the checkpoint is of version {version}, and this release reads up to version "
                f"{VERSION}. Upgrade Tensorrelay"
            )
        entries = [_entry(each) for each in record["tensors"]]
        _require(len({entry.name for entry in entries}) == len(entries), "a repeated name")
    except UsageError:
        raise
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise UsageError(f"{path}: the manifest is damaged ({error!r:.200})") from error
    _check_sizes(folder, entries)
    return entries


def _entry(record: Any) -> Entry:
    name, placement = record["name"], record["placement"]
    numbers = {key: record[key] for key in _NUMBERS[placement]}
    form = Form(record["dtype"], tuple(record["shape"]), placement, **numbers)
    sound = isinstance(name, str) and _counts(*form.shape, *numbers.values())
    _require(
        sound and form.dtype in DTYPES and Layout.dense(form.dtype, form.shape).is_sound, f"tensor {name!r}"
    )
    shards = tuple(
        Shard(each["file"], tuple(each["shape"]), each["size"], each["block_size"], tuple(each["crc32"]))
        for each in record["shards"]
    )
    for shard in shards:
        _require(bool(_OURS.fullmatch(shard.file)), f"the file name {shard.file!r}")
        sound = _counts(*shard.shape, shard.size, shard.block_size, *shard.crc32) and shard.block_size > 0
        _require(sound and len(shard.crc32) == -(-shard.size // shard.block_size), f"shard {shard.file}")
    shapes = [shard.shape for shard in shards]
    if placement == "split":
        before, after = form.shape[: form.axis], form.shape[form.axis + 1 :]
        lengths = [shape[form.axis] for shape in shapes if len(shape) > form.axis]
        sound = bool(shapes) and shapes == [(*before, length, *after) for length in lengths]
        sound &= form.shape == (*before, sum(lengths), *after)
    else:
        sound = shapes == [form.shape]
    _require(sound, f"the shapes of tensor {name!r}")
    return Entry(name, form, shards)


_NUMBERS = {"dense": ("worker",), "replicated": (), "split": ("axis", "halo")}


def _record(entry: Entry) -> dict[str, Any]:
    kept = ("dtype", "shape", "placement", *_NUMBERS[entry.form.placement])
    form = {key: getattr(entry.form, key) for key in kept}
    return {"name": entry.name, **form, "shards": [asdict(shard) for shard in entry.shards]}


def _counts(*values: Any) -> bool:
    return all(type(value) is int and value >= 0 for value in values)


def _require(holds: bool, what: str) -> None:
    if not holds:
        raise ValueError(what)


def _check_sizes(folder: str, entries: Sequence[Entry]) -> None:
    for entry in entries:
        for shard in entry.shards:
            with reading(label := entry.label(folder, shard)):
                status = os.stat(os.path.join(folder, shard.file))
            if not stat.S_ISREG(status.st_mode) or status.st_size != shard.size:
                raise UsageError(
                    f"{label}: truncated or altered: it has {status.st_size:,} bytes, not {shard.size:,}"
                )


def check_renames(folder: str) -> None:
    """Rehearses a commit with two empty files, so that no shard is written where none can be committed."""
    # Always the same names, as a mount that refuses renames may refuse removals too.
    source, target = (os.path.join(folder, f"tensorrelay-{'0' * 32}-{number}.tmp") for number in (1, 2))
    step = "make a file"
    try:
        for path in source, target:
            with suppress(FileExistsError), open(path, "xb"):
                pass
        step = "rename one file over another, which is how a checkpoint is committed"
        os.replace(source, target)
    except OSError as error:
        # A commit under way may have swept the files up, and a full disk may have room by the time of ours.
        if error.errno not in (errno.ENOENT, errno.ENOSPC, errno.EDQUOT):
            raise UsageError(
                f"{folder} does not let this process {step}: {error.strerror}. "
                "Save to a writable disk or network file system; a mounted S3 bucket cannot rename"
            ) from error
    finally:
        for path in source, target:
            with suppress(OSError):
                os.unlink(path)


def commit(
    folder: str, save: str, entries: Sequence[Entry], under_way: Callable[[], Collection[str]]
) -> None:
    """Makes written shards the checkpoint, then removes those of saves that are not under way."""
    record = {"format": FORMAT, "version": VERSION, "tensors": [_record(entry) for entry in entries]}
    draft = os.path.join(folder, f"tensorrelay-{save}-0.tmp")
    renaming = False
    try:
        with _opened(folder) as descriptor:
            # Another process's clean-up must not fall between the check and the rename.
            with suppress(OSError):  # Some network file systems have no locks.
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            _check_sizes(folder, entries)
            with open(draft, "x", encoding="ascii") as stream:
                stream.write(json.dumps(record) + "\n")
                stream.flush()
                os.fsync(stream.fileno())
            _sync(descriptor)  # The shards' names reach the disk before a manifest that gives them.
            with suppress(PermissionError), _opened(os.path.dirname(folder)) as parent:
                _sync(parent)  # The folder itself may be new.
            renaming = True
            os.replace(draft, os.path.join(folder, NAME))
            _sync(descriptor)
            remove(folder, lambda other: other != save and other not in under_way())
    except Exception:
        # No later commit may come to remove the shards. But on NFS, a failed rename may have happened.
        if not (renaming and _may_be_committed(folder, save)):
            remove(folder, save.__eq__)
        raise


def _may_be_committed(folder: str, save: str) -> bool:
    try:
        with open(os.path.join(folder, NAME), "rb") as stream:
            return save.encode() in stream.read()
    except OSError as error:
        return not isinstance(error, FileNotFoundError | IsADirectoryError)


def remove(folder: str, unwanted: Callable[[str], bool]) -> None:
    """The files of some saves. What cannot go now is left for the next commit."""
    with suppress(OSError):
        for name in os.listdir(folder):
            if (ours := _OURS.fullmatch(name)) and unwanted(ours[1]):
                with suppress(OSError):
                    os.unlink(os.path.join(folder, name))


def sync_folder(folder: str) -> None:
    with _opened(folder) as descriptor:
        _sync(descriptor)


def _sync(folder: int) -> None:
    try:
        os.fsync(folder)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some file systems sync only files.
            raise


@contextmanager
def _opened(folder: str) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
