"""Downloads that can be stopped and continued, and that only ever appear whole."""

import gzip
import http.client
import shutil
import tarfile
import zipfile
import zlib
from hashlib import file_digest
from pathlib import Path
from typing import NamedTuple
from urllib.request import Request, urlopen

from tqdm import tqdm

from common import files
from common.cli import BadInput

HOME = Path("downloads")
DAMAGED = (tarfile.TarError, zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, EOFError)


class Source(NamedTuple):
    url: str
    sha256: str | None = None


def install(source: Source, root: Path) -> None:
    """Download an archive and unpack it into `root`. Unfinished work has hidden names."""
    archive = root / f".{Path(source.url).name}"
    staging = root / ".unpacking"
    with files.locked(staging):
        if not archive.exists():
            fetch(source, archive)
        shutil.rmtree(staging, ignore_errors=True)
        try:
            unpack(archive, staging)
        except DAMAGED as error:
            archive.unlink()
            raise BadInput(
                f"{source.url}: a damaged or unsafe archive ({error}); try again"
            ) from error
        else:
            for entry in staging.iterdir():
                if not (root / entry.name).exists():
                    entry.rename(root / entry.name)
            archive.unlink()
        finally:
            shutil.rmtree(staging, ignore_errors=True)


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
    partial = path.with_name(f".{path.name.lstrip('.')}.partial")
    with files.locked(path):  # two downloads into one file would ruin it
        try:
            transfer(source.url, partial)
            with partial.open("rb") as file:
                if source.sha256 and file_digest(file, "sha256").hexdigest() != source.sha256:
                    raise ValueError("wrong checksum")
        except (OSError, http.client.HTTPException, ValueError) as error:
            # What we have is of no use if it is wrong, or longer than the whole (HTTP 416).
            if isinstance(error, ValueError) or getattr(error, "code", None) == 416:
                partial.unlink(missing_ok=True)
            raise BadInput(
                f"{source.url}: download failed ({error}); "
                "run the same command again, or pass your own copy with --root"
            ) from error
        partial.replace(path)


def transfer(url: str, partial: Path) -> None:
    # Ask again for the last byte we have, so that there is always something left to ask for.
    have = max(partial.stat().st_size - 1, 0) if partial.exists() else 0
    headers = {"User-Agent": "peekaboo"}
    if have:
        headers["Range"] = f"bytes={have}-"
    with urlopen(Request(url, headers=headers), timeout=60) as reply, partial.open("ab") as file:
        have = have if reply.status == 206 else 0  # otherwise the server starts over
        file.truncate(have)
        size = reply.length and have + reply.length
        print(f"Downloading {url} into {partial.parent}", flush=True)
        with tqdm.wrapattr(file, "write", total=size, initial=have) as counted:
            shutil.copyfileobj(reply, counted)
    if reply.length:  # the bytes that were still to come
        raise ConnectionError(f"it broke off with {reply.length:,} bytes to go")
