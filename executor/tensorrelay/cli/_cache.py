"""`tensorrelay cache`: this machine's kernels on disk. No command here starts or joins Ray."""

import functools
import json
import os
import secrets
import stat
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from datetime import UTC, datetime
from typing import Any

import click

import tensorrelay as tr
from tensorrelay._text import columns, count, plain
from tensorrelay_workers.cache import bundle
from tensorrelay_workers.cache.disk import Disk, DiskError, File
from tensorrelay_workers.cache.entry import Entry
from tensorrelay_workers.cache.settings import CacheSettings
from tensorrelay_workers.loading.catalogue import FAMILIES
from tensorrelay_workers.protocol.dtypes import DTYPES

_json = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of text.")


def _on_disk(command: Callable[..., None]) -> Callable[..., None]:
    @click.option(
        "--cache-dir", metavar="FOLDER", help="[default: TENSORRELAY_CACHE_DIR, or your user cache folder]"
    )
    @functools.wraps(command)
    def run(cache_dir: str | None, **options: Any) -> None:
        try:
            command(CacheSettings.here(cache_dir).disk(), **options)
        except DiskError as error:
            raise tr.UsageError(str(error)) from error

    return run


@click.group()
def cache() -> None:
    """Inspect, fill and move this machine's compiled kernels."""


@cache.command("list")
@_on_disk
@_json
def list_(disk: Disk, as_json: bool) -> None:
    """The kernels, most recently used first."""
    rows = [
        {
            "key": entry.key,
            "name": entry.name,
            "target": entry.target,
            "compiler": entry.compiler,
            "bytes": file.size,
            "last_used": datetime.fromtimestamp(file.used, UTC).isoformat(timespec="seconds"),
        }
        for file, entry in _entries(disk)
    ]
    if as_json:
        click.echo(json.dumps(rows, indent=2))
    elif not rows:
        click.echo(f"No kernels in {_folder(disk)}")
    else:
        cells = [[*map(str, (row | {"key": str(row["key"])[:12]}).values())] for row in rows]
        click.echo("\n".join(columns([["Key", "Name", "Target", "Compiler", "Bytes", "Last used"], *cells])))


@cache.command()
@_on_disk
@_json
def stats(disk: Disk, as_json: bool) -> None:
    """Where the cache is and how full. It verifies every entry."""
    files = disk.files()
    found = [_sound_target(disk, file.key) for file in files if file.key is not None]
    targets = Counter(target for target in found if target is not None)
    facts: dict[str, Any] = {
        "cache_dir": str(disk.folder.parent),
        "entries": targets.total(),
        "bytes": sum(file.size for file in files if file.ours),
        "max_bytes": disk.limit,
        "by_target": dict(sorted(targets.items())),
        "damaged": found.count(None),
        "stray_files": sum(not file.ours for file in files),
    }
    if as_json:
        click.echo(json.dumps(facts, indent=2))
        return
    by_target = ", ".join(f"{number:,} for {target}" for target, number in facts["by_target"].items())
    rows = [
        ("Folder", _folder(disk)),
        ("Kernels", by_target or "0"),
        ("Size", f"{facts['bytes']:,} of {disk.limit:,} bytes"),
        ("Damaged", f"{facts['damaged']:,}"),
        ("Stray", f"{facts['stray_files']:,}"),
    ]
    click.echo("\n".join(columns(rows)))


@cache.command()
@_on_disk
def clear(disk: Disk) -> None:
    """Remove every kernel, and no other file."""
    removed = sum(file.key is not None for file in disk.clear())
    click.echo(f"Removed {count(removed, 'kernel')} from {_folder(disk)}")


@cache.command()
@_on_disk
@click.option(
    "--target",
    "targets",
    multiple=True,
    metavar="TARGET",
    help="A GPU such as sm_90, or x86_64_v3, x86_64_v2, x86_64 or aarch64.  [default: this machine's CPU]",
)
@click.option("--op", "ops", multiple=True, type=click.Choice(FAMILIES), help="Only this op's kernels.")
@click.option("--dtype", "dtypes", multiple=True, type=click.Choice(list(DTYPES)), help="Only this dtype's.")
def warm(disk: Disk, targets: tuple[str, ...], ops: tuple[str, ...], dtypes: tuple[str, ...]) -> None:
    """Compile the built-in kernels ahead of time. It needs no GPU.

    --target, --op and --dtype may each be given several times.
    """
    # Here, so that the other commands do not import the back ends.
    from tensorrelay_workers.backends.cpu.compiler import host_target
    from tensorrelay_workers.loading.warm import fill, plan

    plans = [
        plan(each, ops or FAMILIES, dtypes or DTYPES) for each in dict.fromkeys(targets or [host_target()])
    ]
    keys: set[str] = set()
    for compiler, sources in plans:
        label = f"Warming {count(len(sources), 'kernel')} for {compiler.target}"
        with (
            closing(fill(disk, compiler, sources)) as filling,
            click.progressbar(filling, len(sources), label, file=sys.stderr) as progress,
        ):
            outcomes = dict(progress)
        keys.update(outcomes)
        compiled = sum(outcomes.values())
        click.echo(f"{compiler.target}: {compiled:,} compiled, {len(outcomes) - compiled:,} already there")
    _require_kept(disk, keys)


@cache.command()
@_on_disk
@click.argument("file")
def export(disk: Disk, file: str) -> None:
    """Write every kernel to the bundle FILE."""
    target = os.path.realpath(file)
    part = os.path.join(os.path.dirname(target), f".bundle-{secrets.token_hex(8)}")
    with _using(file, "written"):
        # Renaming over a device such as /dev/null would replace the device.
        if not os.path.basename(file) or (os.path.exists(target) and not os.path.isfile(target)):
            raise tr.UsageError(f"{file}: is a folder, a pipe or a device, not a file")
        try:
            with open(part, "xb") as stream:
                written = bundle.write(stream, (entry for _, entry in _entries(disk)))
                stream.flush()
                os.fsync(stream.fileno())
            if not written:
                raise tr.UsageError(f"no kernels in {disk.folder.parent}; run a job or `cache warm` first")
            os.replace(part, target)
        finally:
            with suppress(OSError):
                os.unlink(part)
    click.echo(f"Exported {count(written, 'kernel')} to {plain(file)}")


@cache.command("import")
@_on_disk
@click.argument("file")
def import_(disk: Disk, file: str) -> None:
    """Add the kernels of the bundle FILE. It is executable code: import only what you trust."""
    with _using(file, "read"):
        if not stat.S_ISREG(os.stat(file).st_mode):
            raise tr.UsageError(f"{file}: is a folder, a pipe or a device, not a file")
        with open(file, "rb") as stream:
            if (size := os.fstat(stream.fileno()).st_size) > disk.limit:
                raise tr.UsageError(f"{file}: has {size:,} bytes, but {_over(disk)}")
            # All of it is verified first, so that a bad bundle adds nothing.
            keys = {entry.key for entry in bundle.read(stream, file)}
            stream.seek(0)
            added = sum(disk.put(entry) for entry in bundle.read(stream, file))
    _require_kept(disk, keys)
    click.echo(f"Imported {count(added, 'kernel')} into {_folder(disk)}; {len(keys) - added:,} already there")


def _entries(disk: Disk) -> Iterator[tuple[File, Entry]]:
    for file in disk.files():
        try:
            if file.key is not None and (entry := disk.get(file.key, touch=False)) is not None:
                yield file, entry
        except DiskError as error:
            click.echo(f"Skipped: {plain(str(error))}", err=True)


def _sound_target(disk: Disk, key: str) -> str | None:
    with suppress(DiskError):
        if (entry := disk.get(key, touch=False)) is not None:
            return entry.target
    return None


def _require_kept(disk: Disk, keys: set[str]) -> None:
    if lost := keys - {file.key for file in disk.files()}:
        raise tr.UsageError(f"{count(len(lost), 'kernel')} did not fit: {_over(disk)}")


def _over(disk: Disk) -> str:
    return f"the cache may hold {disk.limit:,} bytes; raise TENSORRELAY_CACHE_MAX_BYTES"


@contextmanager
def _using(file: str, how: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise tr.UsageError(f"{file}: cannot be {how}: {error.strerror or error}") from error


def _folder(disk: Disk) -> str:
    return plain(str(disk.folder.parent))
