"""Downloads that can be stopped and continued, and that only ever appear whole."""

import gzip
import hashlib
import http.client
import shutil
import tarfile
import urllib.request
import zipfile
import zlib
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from common.cli import BadInput

HOME = Path("downloads")


class Source(NamedTuple):
    url: str
    sha256: str | None = None


def install(source: Source, root: Path) -> None:
    """Download an archive and unpack it into `root`. Unfinished work has hidden names."""
    archive, staging = root / f".{source.url.rsplit('/', 1)[1]}", root / ".unpacking"
    if not archive.exists():
        fetch(source, archive)
    shutil.rmtree(staging, ignore_errors=True)
    try:
        unpack(archive, staging)
    except (tarfile.TarError, zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, EOFError) as error:
        shutil.rmtree(staging, ignore_errors=True)
        archive.unlink()
        raise BadInput(f"{source.url}: a damaged or unsafe archive ({error}); try again") from error
    for entry in staging.iterdir():
        if not (root / entry.name).exists():
            entry.rename(root / entry.name)
    shutil.rmtree(staging)
    archive.unlink()


def unpack(archive: Path, folder: Path) -> None:
    """Nothing lands outside `folder`: zipfile cleans each name, and tarfile's filter refuses."""
    if archive.suffix == ".zip":
        with zipfile.ZipFile(archive) as zipped:
            zipped.extractall(folder, tqdm(zipped.namelist(), "unpacking", unit="file"))
    else:
        with gzip.open(archive) as stream, tarfile.open(fileobj=stream, mode="r|") as tar:
            tar.extractall(folder, tqdm(tar, "unpacking", unit="file"), filter="data")
            stream.read()  # gzip's checksum comes at the very end


def fetch(source: Source, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name.lstrip('.')}.partial")
    try:
        transfer(source.url, partial)
    except (OSError, http.client.HTTPException) as error:
        way_out = "run the same command to resume, or pass your own copy with --root"
        raise BadInput(f"{source.url}: download failed ({error}); {way_out}") from error
    if source.sha256:
        with partial.open("rb") as file:
            found = hashlib.file_digest(file, "sha256").hexdigest()
        if found != source.sha256:
            partial.unlink()
            way_out = "try again, or pass your own copy with --root"
            raise BadInput(f"{source.url}: wrong checksum ({found}); {way_out}")
    partial.replace(path)


def transfer(url: str, partial: Path) -> None:
    # Ask again for the last byte we have, so that there is always something left to ask for.
    have = max(partial.stat().st_size - 1, 0) if partial.exists() else 0
    headers = {"User-Agent": "peekaboo"} | ({"Range": f"bytes={have}-"} if have else {})
    with urllib.request.urlopen(urllib.request.Request(url, headers=headers), timeout=60) as reply:
        have = have if reply.status == 206 else 0  # otherwise the server starts over
        size = have + reply.length if reply.length is not None else None
        amount = tqdm.format_sizeof(size, "B") if size else "size unknown"
        print(f"Downloading {url} ({amount}) into {partial.parent}", flush=True)
        with (
            partial.open("ab") as file,
            tqdm(initial=have, total=size, unit="B", unit_scale=True) as bar,
        ):
            file.truncate(have)
            while chunk := reply.read(1 << 20):
                bar.update(file.write(chunk))
    if size and partial.stat().st_size != size:
        raise ConnectionError(f"it broke off after {partial.stat().st_size:,} of {size:,} bytes")
