"""The response cache: an SQLite database of raw responses, keyed by request key and snapshot.

A snapshot is the model name that the server reported. A response is stored when it arrives, and is never
replaced. The database also holds what a later command needs to resume: each model's latest snapshot and
parameter fallbacks, the failed requests, and the open batches.
"""

import json
import os
import shutil
import sqlite3
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal, NamedTuple

from harness.core.errors import RESUME_HINT, HarnessError, InputError, require_known_format
from harness.core.protocols import Answer, JsonDict
from harness.core.serialization import to_json
from harness.storage.records import deserialize_response
from harness.storage.run_store import CACHE_FILENAME

CACHE_FORMAT = 2
_QUERY_BATCH_SIZE = 900  # keys per query, which is below SQLite's limit on bound parameters
_BUSY_TIMEOUT_SECONDS = 60

# A snapshot is stored as JSON, since it may be null or any string that a server sends. The table `served` has
# the latest snapshots, `adaptations` the parameter fallbacks, and `setbacks` the failed requests.
_SCHEMA = """
CREATE TABLE answers (
    key BLOB NOT NULL, snapshot BLOB NOT NULL, answer BLOB NOT NULL, UNIQUE (key, snapshot)
);
CREATE TABLE served (model TEXT PRIMARY KEY, snapshot BLOB NOT NULL);
CREATE TABLE adaptations (model TEXT PRIMARY KEY, changes BLOB NOT NULL);
CREATE TABLE setbacks (key BLOB NOT NULL, kind TEXT NOT NULL, UNIQUE (key, kind));
CREATE TABLE batches (number INTEGER PRIMARY KEY, model TEXT, created REAL, id TEXT, keys BLOB, account TEXT);
"""
# The script that upgrades each earlier format to CACHE_FORMAT. A new database has format 0.
_MIGRATIONS = {
    0: _SCHEMA,
    1: f"""
        ALTER TABLE answers RENAME TO answers_1;
        ALTER TABLE batches RENAME TO batches_1;
        {_SCHEMA}
        INSERT INTO answers SELECT key, snapshot_of(answer), answer FROM answers_1;
        INSERT INTO batches SELECT *, NULL FROM batches_1;
        DROP TABLE answers_1;
        DROP TABLE batches_1;
    """,
}

FailureKind = Literal["rejected", "failed"]


class OpenBatch(NamedTuple):
    """A batch whose results have not been stored yet."""

    row_id: int
    created: float  # Unix time
    id: str | None  # None until the provider's id is received, which never happens if the process dies first
    keys: Sequence[str]
    account: str | None  # the fingerprint of the API key that submitted it; None in cache format 1


class ResponseCache:
    """A thread-safe cache, which opens its database on first use. Request keys are hexadecimal strings.

    With `dry_run`, new responses are kept only in memory. A rejection is always kept only in memory, so that
    a later command sends the request again.
    """

    def __init__(self, runs_directory: Path, *, dry_run: bool = False) -> None:
        self.path = runs_directory / CACHE_FILENAME
        self._dry_run = dry_run
        self._lock = threading.Lock()
        self._connection: sqlite3.Connection | None = None
        self._exit_stack = ExitStack()
        self._in_memory: dict[str | None, dict[str, Answer]] = defaultdict(dict)  # by snapshot, then by key

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self._exit_stack.close()

    def put(self, key: str, response: Answer) -> None:
        """Store `response`, unless the database already has one for the same key and snapshot."""
        if self._dry_run or response.is_rejected:
            self._in_memory[response.model][key] = response
        else:
            values = bytes.fromhex(key), to_json(response.model), to_json(response)
            self._execute("INSERT OR IGNORE INTO answers VALUES (?, ?, ?)", *values)

    def get(self, keys: Sequence[str], snapshot: str | None = None) -> Iterator[Answer | None]:
        """Yield for each key the response of `snapshot`, or else one that names no snapshot, or else None."""
        snapshot_json, null_json = to_json(snapshot), to_json(None)
        for key_batch in _iter_key_batches(keys):
            rows = self._select_responses("key, snapshot, answer", key_batch)
            stored = {(key, row_snapshot): response_json for key, row_snapshot, response_json in rows}
            for key in key_batch:
                if response_json := stored.get((key, snapshot_json)) or stored.get((key, null_json)):
                    yield deserialize_response(*json.loads(response_json))
                else:
                    yield self._in_memory[snapshot].get(key.hex()) or self._in_memory[None].get(key.hex())

    def get_earliest(self, key: str) -> Answer | None:
        """Return the response to `key` that was stored first, from any snapshot."""
        rows = self._execute("SELECT answer FROM answers WHERE key = ? ORDER BY rowid", bytes.fromhex(key))
        if rows:
            return deserialize_response(*json.loads(rows[0][0]))
        return next((responses[key] for responses in self._in_memory.values() if key in responses), None)

    def find_cached_keys(self, keys: Sequence[str]) -> dict[str | None, set[str]]:
        """Return, by snapshot, those of `keys` that have a response."""
        keys_by_snapshot_json: dict[bytes, set[str]] = defaultdict(set)
        for key_batch in _iter_key_batches(keys):
            for key, snapshot_json in self._select_responses("key, snapshot", key_batch):
                keys_by_snapshot_json[snapshot_json].add(key.hex())
        keys_by_snapshot = {
            json.loads(snapshot_json): cached_keys
            for snapshot_json, cached_keys in keys_by_snapshot_json.items()
        }
        for snapshot, responses in self._in_memory.items():
            if cached_keys := responses.keys() & keys:
                keys_by_snapshot.setdefault(snapshot, set()).update(cached_keys)
        return keys_by_snapshot

    def has_response(self, key_prefix: str, snapshot: str | None) -> bool:
        """Return whether a key that starts with `key_prefix` has a response of `snapshot`; None means any."""
        min_key = bytes.fromhex(key_prefix)
        max_key = min_key + b"\xff" * 32
        rows = self._execute("SELECT snapshot FROM answers WHERE key BETWEEN ? AND ?", min_key, max_key)
        return any(snapshot in (None, json.loads(snapshot_json)) for (snapshot_json,) in rows)

    def invalidate_entries(self, keys: Sequence[str]) -> None:
        """Move the responses of `keys` to random keys, so that they are kept but never looked up."""
        if self._dry_run:
            return
        for key in keys:
            self._execute("UPDATE answers SET key = randomblob(32) WHERE key = ?", bytes.fromhex(key))

    def record_failures(self, keys: Sequence[str], kind: FailureKind) -> None:
        """Record failed requests as evidence for the `FailureClassifier` of later commands.

        Those commands still send the requests, because a failure is not billed and a server can change.
        """
        if self._dry_run:
            return
        for key in keys:
            self._execute("INSERT OR IGNORE INTO setbacks VALUES (?, ?)", bytes.fromhex(key), kind)

    def has_failure(self, key: str, kind: FailureKind) -> bool:
        rows = self._execute("SELECT 1 FROM setbacks WHERE key = ? AND kind = ?", bytes.fromhex(key), kind)
        return bool(rows)

    def get_latest_snapshot(self, model_key: str) -> str | None:
        """Return the model name that the model's server reported last."""
        rows = self._execute("SELECT snapshot FROM served WHERE model = ?", model_key)
        return str(json.loads(rows[0][0])) if rows else None

    def set_latest_snapshot(self, model_key: str, snapshot: str) -> None:
        self._execute("INSERT OR REPLACE INTO served VALUES (?, ?)", model_key, to_json(snapshot))

    def get_parameter_fallbacks(self, model_key: str) -> JsonDict:
        """Return the parameter changes with which the model's server last accepted a request."""
        rows = self._execute("SELECT changes FROM adaptations WHERE model = ?", model_key)
        return dict(json.loads(rows[0][0])) if rows else {}

    def set_parameter_fallbacks(self, model_key: str, fallbacks: JsonDict) -> None:
        self._execute("INSERT OR REPLACE INTO adaptations VALUES (?, ?)", model_key, to_json(fallbacks))

    def begin_batch(self, model_key: str, account: str, keys: Sequence[str]) -> OpenBatch:
        """Record a batch that is about to be submitted, and return it without an id."""
        statement = "INSERT INTO batches VALUES (NULL, ?, ?, NULL, ?, ?) RETURNING number, created"
        [(row_id, created)] = self._execute(statement, model_key, time.time(), to_json(keys), account)
        return OpenBatch(row_id, created, None, keys, account)

    def set_batch_id(self, batch: OpenBatch, batch_id: str) -> OpenBatch:
        """Record the provider's id of `batch`, and return the batch with that id."""
        self._execute("UPDATE batches SET id = ? WHERE number = ?", batch_id, batch.row_id)
        return batch._replace(id=batch_id)

    def end_batch(self, batch: OpenBatch) -> None:
        """Mark `batch` as closed. Its id stays in `list_batch_ids`."""
        self._execute("UPDATE batches SET keys = NULL WHERE number = ?", batch.row_id)

    def list_open_batches(self, model_key: str) -> list[OpenBatch]:
        statement = "SELECT number, created, id, keys, account FROM batches WHERE model = ? AND keys NOT NULL"
        return [
            OpenBatch(row_id, created, batch_id, list(json.loads(keys_json)), account)
            for row_id, created, batch_id, keys_json, account in self._execute(statement, model_key)
        ]

    def list_batch_ids(self) -> set[str]:
        return {batch_id for (batch_id,) in self._execute("SELECT id FROM batches")}

    def _select_responses(self, columns: str, keys: Sequence[bytes]) -> list[Any]:
        placeholders = ",".join("?" * len(keys))
        return self._execute(f"SELECT {columns} FROM answers WHERE key IN ({placeholders})", *keys)

    def _execute(self, statement: str, *values: object) -> list[Any]:
        """Execute `statement` in its own transaction, and return all rows."""
        try:
            with self._lock:
                if self._connection is None:
                    self._connection = self._open_database()
                return self._connection.execute(statement, values).fetchall()
        except sqlite3.OperationalError as error:
            raise HarnessError(
                f"Cannot write {self.path}: {error}. If the disk is full, free some space. {RESUME_HINT}"
            ) from None
        except sqlite3.DatabaseError as error:
            raise InputError(
                f"{self.path} is corrupt ({error}). Restore it from a backup, or move it elsewhere: the "
                "responses in the stored runs are still used."
            ) from None

    def _open_database(self) -> sqlite3.Connection:
        if self._dry_run and not self.path.exists():
            connection = _connect(":memory:")
            connection.executescript(_SCHEMA)
            return connection
        path = self.path
        if self._dry_run and not (os.access(path, os.W_OK) and os.access(path.parent, os.W_OK)):
            path = self._copy_database()
        path.parent.mkdir(parents=True, exist_ok=True)
        connection = _connect(path)
        require_known_format(self.path, "cache", _read_format_version(connection), CACHE_FORMAT)
        if _read_format_version(connection) < CACHE_FORMAT:
            _migrate_database(path)
        connection.execute("PRAGMA synchronous = NORMAL")
        return connection

    def _copy_database(self) -> Path:
        """Return a temporary copy, since SQLite needs write permission even to read in WAL mode."""
        directory = Path(self._exit_stack.enter_context(TemporaryDirectory()))
        for name in (CACHE_FILENAME, f"{CACHE_FILENAME}-wal"):
            if self.path.with_name(name).exists():
                shutil.copyfile(self.path.with_name(name), directory / name)
        return directory / CACHE_FILENAME


def _migrate_database(path: Path) -> None:
    from filelock import FileLock

    # SQLite's busy timeout does not apply to a change of the journal mode, so a file lock is needed.
    with FileLock(f"{path}.lock"), closing(_connect(path)) as connection:
        if (version := _read_format_version(connection)) < CACHE_FORMAT:
            connection.create_function("snapshot_of", 1, _extract_snapshot_json)
            connection.execute("PRAGMA journal_mode = WAL")
            connection.executescript(
                f"BEGIN IMMEDIATE; {_MIGRATIONS[version]} PRAGMA user_version = {CACHE_FORMAT}; COMMIT"
            )


def _connect(database: str | Path) -> sqlite3.Connection:
    return sqlite3.connect(
        database, timeout=_BUSY_TIMEOUT_SECONDS, isolation_level=None, check_same_thread=False
    )


def _read_format_version(connection: sqlite3.Connection) -> int:
    [(version,)] = connection.execute("PRAGMA user_version").fetchall()
    return int(version)


def _extract_snapshot_json(response_json: bytes) -> bytes:
    return to_json(Answer(*json.loads(response_json)).model)


def _iter_key_batches(keys: Sequence[str]) -> Iterator[list[bytes]]:
    for start in range(0, len(keys), _QUERY_BATCH_SIZE):
        yield [*map(bytes.fromhex, keys[start : start + _QUERY_BATCH_SIZE])]
