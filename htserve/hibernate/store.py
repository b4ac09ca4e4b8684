"""The hibernation folder, with a subfolder for each snapshot.

Files never change once written, and replacing a manifest is the one step that publishes them. So a reader needs no
lock, and a writer that dies leaves only files that nothing refers to.
"""

import os
import re
import secrets
import shutil
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import BinaryIO

import msgspec

from htserve.checkpoint.paths import require_utf8
from htserve.errors import UserError
from htserve.hibernate.hashing import bytes_hash, value_hash
from htserve.hibernate.manifest import BLOB_NAME, Blob, Damaged, Identity, Manifest, ModelFile
from htserve.hibernate.retention import cuts
from htserve.messages import Stamp
from htserve.planning.plan import Sharing

SNAPSHOT_NAME = re.compile(r"snapshot-[0-9a-f]{32}")
MANIFEST = "manifest.json"
LOCK = "htserve.lock"
LOCK_SECONDS = 300
MAX_DEFAULT_BUDGET, DEFAULT_DISK_SHARE = 100 << 30, 0.25


class Parked(msgspec.Struct, frozen=True):
    """What `/status` says of a snapshot."""

    model: str
    parked_at: datetime
    cards: list[str]
    n_bytes: int
    cached_tokens: int


class Snapshot:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def manifest(self) -> Manifest | None:
        """None if nothing has been published here."""
        try:
            return msgspec.json.decode((self.folder / MANIFEST).read_bytes(), type=Manifest)
        except FileNotFoundError:
            return None
        except (OSError, ValueError, msgspec.DecodeError) as error:
            raise Damaged(f"the snapshot's manifest is damaged or of another version ({error})") from None

    def holds(self, blob: Blob) -> bool:
        path = self.folder / blob.name
        return path.is_file() and path.stat().st_size == blob.n_bytes

    def open(self, blob: Blob) -> BinaryIO:
        try:
            return (self.folder / blob.name).open("rb")
        except OSError as error:
            raise Damaged(f"{blob.name} cannot be read ({error.strerror})") from None

    def read(self, blob: Blob) -> bytes:
        with self.open(blob) as file:
            data = file.read(blob.n_bytes + 1)
        if bytes_hash(data) != blob.hash:
            raise Damaged(f"{blob.name} is damaged")
        return data

    @contextmanager
    def create(self, owner: str, kind: str) -> Iterator[tuple[str, BinaryIO]]:
        """A new file and its name. It is on the disk once the block ends."""
        name = f"{owner}.{secrets.token_hex(8)}.{kind}"
        assert re.match(BLOB_NAME, name)
        self.folder.mkdir(0o700, exist_ok=True)
        with os.fdopen(os.open(self.folder / name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            yield name, file
            file.flush()
            os.fsync(file.fileno())

    def write(self, owner: str, kind: str, data: bytes) -> Blob:
        with self.create(owner, kind) as (name, file):
            file.write(data)
        return Blob(name, len(data), bytes_hash(data))

    def publish(self, manifest: Manifest) -> None:
        draft = self.write("manifest", "draft", msgspec.json.format(msgspec.json.encode(manifest)))
        _sync(self.folder)  # so that no power cut leaves a manifest without its files
        (self.folder / draft.name).replace(self.folder / MANIFEST)
        _sync(self.folder)
        _sync(self.folder.parent)

    def sweep(self, kept: Collection[Blob]) -> None:
        """Deletes our other files, and the folder if that empties it."""
        names = {blob.name for blob in kept}
        for path in self.folder.iterdir():
            if re.match(BLOB_NAME, path.name) and path.name not in names and path.is_file() and not path.is_symlink():
                path.unlink()
        with suppress(OSError):
            self.folder.rmdir()


class Store:
    def __init__(self, folder: Path, budget_bytes: int | None = None) -> None:
        self.folder, self._budget_bytes = folder, budget_bytes

    def prepare(self) -> None:
        """Refuses at start-up what would otherwise fail at shutdown, and cost the conversations."""
        self.check()
        try:
            self._make_folder()
        except OSError as error:
            raise UserError(f"Cannot use {self.folder}: {error.strerror}. Give --hibernate-dir a folder.") from None

    def check(self) -> None:
        """What `prepare` would refuse, found without making the folder."""
        require_utf8(self.folder)
        nearest = next(path for path in (self.folder, *self.folder.parents) if os.path.lexists(path))
        if not nearest.is_dir():
            raise UserError(f"{nearest} is not a folder. Give --hibernate-dir a folder.")
        if not os.access(nearest, os.R_OK | os.W_OK | os.X_OK):
            raise UserError(f"Cannot write to {nearest}. Change its permissions, or give another --hibernate-dir.")

    def snapshot(self, identity: Identity) -> Snapshot:
        return Snapshot(self.folder / f"snapshot-{value_hash(identity)}")

    def manifests(self) -> list[Manifest]:
        """Those that can be read, newest first."""
        found = []
        for snapshot in self._snapshots():
            with suppress(Damaged):
                found.append(snapshot.manifest())
        return sorted(filter(None, found), key=lambda manifest: manifest.parked_at, reverse=True)

    def known_files(self) -> dict[tuple[str, Stamp], ModelFile]:
        """The model files whose hashes a manifest has, by name and stamp."""
        return {(file.name, file.stamp): file for manifest in self.manifests() for file in manifest.files}

    def parked(self) -> list[Parked]:
        return [
            Parked(
                model=manifest.files[0].name,
                parked_at=manifest.parked_at,
                cards=[shard.card for shard in manifest.shards],
                n_bytes=manifest.n_bytes,
                cached_tokens=manifest.n_tokens,
            )
            for manifest in self.manifests()
        ]

    def has_weights(self, identity: Identity) -> bool:
        snapshot = self.snapshot(identity)
        return any(
            all(shard.weights and snapshot.holds(shard.weights) for shard in manifest.shards)
            for manifest in self.manifests()
            if manifest.identity == identity
        )

    def splits(self, files: Sequence[Path]) -> list[Sharing]:
        """Of the snapshots whose model has files of these sizes, newest first. The ranks compare the content."""
        sizes = [file.stat().st_size for file in files]
        return [found.split for found in self.manifests() if [file.stamp.n_bytes for file in found.files] == sizes]

    @contextmanager
    def writing(self, snapshot: Snapshot) -> Iterator[None]:
        """Keeps other writers out. Tidies up before, to make room, and after, however the writing ended."""
        from filelock import FileLock, Timeout  # a slow import, which listing does without

        self._make_folder()
        try:
            lock = FileLock(self.folder / LOCK, mode=0o600).acquire(LOCK_SECONDS)
        except Timeout:
            raise UserError(f"another server has been parking there for {LOCK_SECONDS} s") from None
        with lock:
            self._tidy(snapshot)
            try:
                yield
            finally:
                self._tidy(snapshot)

    def _make_folder(self) -> None:
        self.folder.mkdir(0o700, parents=True, exist_ok=True)

    def _tidy(self, current: Snapshot) -> None:
        """Keeps to the budget, and deletes the files that no manifest names. What cannot be deleted stays."""
        default = min(MAX_DEFAULT_BUDGET, int(DEFAULT_DISK_SHARE * shutil.disk_usage(self.folder).total))
        manifests = {self.snapshot(manifest.identity).folder: manifest for manifest in self.manifests()}
        spent = manifests.pop(current.folder).n_bytes if current.folder in manifests else 0
        for identity, rest in cuts([*manifests.values()], (self._budget_bytes or default) - spent).items():
            with suppress(OSError):
                if rest:
                    self.snapshot(identity).publish(rest)
                else:
                    (self.snapshot(identity).folder / MANIFEST).unlink()
        for snapshot in self._snapshots():
            with suppress(OSError, Damaged):  # a manifest that we cannot read may be a later version's
                manifest = snapshot.manifest()
                snapshot.sweep(manifest.blobs if manifest else ())

    def _snapshots(self) -> list[Snapshot]:
        folders = (path for path in self.folder.glob("snapshot-*/") if SNAPSHOT_NAME.fullmatch(path.name))
        return [Snapshot(folder) for folder in folders if not folder.is_symlink()]


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
