"""The connection to SQLite or PostgreSQL. Every call blocks, and any thread may make it."""

import contextlib
import fcntl
import os
import sqlite3
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from manylora.errors import ConfigError, Detail, ErrorText, UnavailableError
from manylora.registry import schema

SQLITE_FILE = "registry.sqlite"
VERSION_TABLE = "manylora_schema"

_WAIT_SECONDS = 3
"""How long a lock or a connection is waited for, before the database counts as away."""
_ABANDONED_SECONDS = 60
"""PostgreSQL ends a transaction that is idle for this long, since it may hold up every change."""
_MIGRATION_LOCK = int.from_bytes(b"manylora")
"""The key of PostgreSQL's advisory lock."""


class Database:
    """What the kinds of database share. Its tables are made by the first write."""

    is_shared = False
    """Whether other processes may change it."""

    def __init__(self, engine: sa.Engine, place: str) -> None:
        self.exists = False
        """Whether it has its tables."""
        self._engine = engine
        self._place = place
        self._creating = threading.Lock()

    def __str__(self) -> str:
        return self._place

    def open(self) -> None:
        """Make the tables, or bring those of an older release up to date."""
        with self._creating, self._outages():
            if self.exists:
                return
            self._prepare()
            if self._stored_revision() != schema.REVISION:
                self._migrate()
            self.exists = True

    def create(self) -> None:
        """Open the database for a write, which can only fail for now."""
        try:
            self.open()
        except ConfigError as error:
            raise self._unavailable(str(error)) from error

    @contextlib.contextmanager
    def transaction(self, write: bool = False) -> Iterator[sa.Connection]:
        """Run a block that sees one state of the database, and commit it at its end."""
        if write:
            self.create()
        with self._outages(), self._begin(write) as connection:
            yield connection

    def upsert(self, table: sa.Table) -> Any:
        """Return an insert that has `on_conflict_do_update`."""
        return sqlite.insert(table)

    def close(self) -> None:
        self._engine.dispose()

    def _prepare(self) -> None:
        """Do what must come before the first connection."""

    @contextlib.contextmanager
    def _begin(self, write: bool) -> Iterator[sa.Connection]:
        with self._engine.begin() as connection:
            # A transaction that took the write lock later could not wait for it.
            connection.exec_driver_sql("BEGIN IMMEDIATE" if write else "BEGIN")
            yield connection

    def _lock_schema(self, connection: sa.Connection) -> None:
        """Keep others from migrating too. In SQLite the write lock does that."""

    def _stored_revision(self) -> str | None:
        with self._begin(write=False) as connection:
            if not sa.inspect(connection).has_table(VERSION_TABLE):
                return None
            return connection.scalar(sa.text(f"SELECT version_num FROM {VERSION_TABLE}"))

    def _migrate(self) -> None:
        # Alembic is slow to import, and most starts do not need it.
        from alembic import command, config, util

        settings = config.Config()
        scripts = str(Path(__file__).with_name("migrations"))
        settings.set_main_option("script_location", scripts.replace("%", "%%"))
        with self._begin(write=True) as connection:
            self._lock_schema(connection)
            settings.attributes.update(connection=connection, version_table=VERSION_TABLE)
            try:
                command.upgrade(settings, "head")
            except util.CommandError as error:
                raise ConfigError(
                    f"The registry in {self} was written by a later release of manylora. Upgrade "
                    "this one, or give it another --registry."
                ) from error

    @contextlib.contextmanager
    def _outages(self) -> Iterator[None]:
        try:
            yield
        except (sa.exc.IntegrityError, sa.exc.DataError):
            raise  # these are mistakes of ours
        except OSError as error:
            cure = "give --registry a folder that can be written, or none"
            raise self._unavailable(f"{self}: {error.strerror}; {cure}") from error
        except (sa.exc.DBAPIError, sa.exc.TimeoutError) as error:
            cause = " ".join(str(getattr(error, "orig", error)).split())
            raise self._unavailable(f"{self}: {cause}") from error

    def _unavailable(self, cause: str) -> UnavailableError:
        return UnavailableError(
            ErrorText("The registry cannot be used just now", Detail(f" ({cause})"), ". Retry.")
        )


class MemoryDatabase(Database):
    """SQLite in memory, which ends with the process."""

    def __init__(self) -> None:
        options = {"check_same_thread": False, "isolation_level": None}
        engine = sa.create_engine("sqlite://", poolclass=sa.StaticPool, connect_args=options)
        super().__init__(engine, "memory")
        self._connection_lock = threading.Lock()

    @contextlib.contextmanager
    def _begin(self, write: bool) -> Iterator[sa.Connection]:
        with self._connection_lock, super()._begin(write) as connection:
            yield connection


class FolderDatabase(Database):
    """SQLite in a folder."""

    def __init__(self, folder: Path, is_shared: bool) -> None:
        engine = sa.create_engine("sqlite://", creator=self._connect, poolclass=sa.QueuePool)
        super().__init__(engine, str(folder))
        self.is_shared = is_shared
        self._folder = folder
        self._lock_file: int | None = None

    def open_if_present(self) -> None:
        """Open the database, unless nothing has been written to it yet."""
        if not os.path.exists(self._folder / SQLITE_FILE):
            return
        with self._outages():
            self._prepare()
            if self._stored_revision():
                self.open()

    def close(self) -> None:
        super().close()
        if self._lock_file is not None:
            os.close(self._lock_file)
            self._lock_file = None

    def _connect(self) -> sqlite3.Connection:
        connection = sqlite3.connect(
            self._folder / SQLITE_FILE, _WAIT_SECONDS, isolation_level=None, check_same_thread=False
        )
        # Unlike a write-ahead log, this journal lets a full disk be read, and keeps its space for
        # the unload that frees some.
        connection.execute("PRAGMA journal_mode = PERSIST")
        connection.execute("PRAGMA synchronous = FULL")
        return connection

    def _prepare(self) -> None:
        if self._lock_file is not None:
            return
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock_file = os.open(self._folder / "lock", os.O_CREAT | os.O_RDWR, 0o666)
        kind = fcntl.LOCK_SH if self.is_shared else fcntl.LOCK_EX
        try:
            fcntl.flock(lock_file, kind | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(lock_file)
            raise ConfigError(
                f"Another process uses the registry in {self._folder}. Give each server its own "
                "--registry, or give all of them the same one to share their adapters."
            ) from None
        self._lock_file = lock_file


class PostgresDatabase(Database):
    is_shared = True

    def __init__(self, url: str) -> None:
        try:
            parsed = sa.make_url(url)
        except (sa.exc.ArgumentError, ValueError):
            raise ConfigError(
                "--registry is not a valid URL; write postgresql://USER:PASSWORD@HOST:PORT/NAME."
            ) from None
        # Without these, a host that vanishes is waited for until TCP gives up, after minutes.
        timeouts = {
            "connect_timeout": str(_WAIT_SECONDS),
            "tcp_user_timeout": str(2000 * _WAIT_SECONDS),
            "keepalives_idle": str(_WAIT_SECONDS),
            "keepalives_interval": "1",
        }
        full = parsed.set(drivername="postgresql+psycopg", query=timeouts | dict(parsed.query))
        try:
            engine = sa.create_engine(full, pool_pre_ping=True, pool_timeout=_WAIT_SECONDS)
        except ImportError:
            raise ConfigError(
                "A registry in PostgreSQL needs psycopg: pip install 'psycopg[binary]'"
            ) from None
        place = parsed.difference_update_query(["password", "sslpassword"])
        super().__init__(engine, place.render_as_string(hide_password=True))

    def upsert(self, table: sa.Table) -> Any:
        return postgresql.insert(table)

    @contextlib.contextmanager
    def _begin(self, write: bool) -> Iterator[sa.Connection]:
        with self._engine.begin() as connection:
            if write:
                connection.exec_driver_sql(
                    f"SET LOCAL lock_timeout = '{_WAIT_SECONDS}s'; "
                    f"SET LOCAL idle_in_transaction_session_timeout = '{_ABANDONED_SECONDS}s'"
                )
            else:
                connection.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
            yield connection

    def _lock_schema(self, connection: sa.Connection) -> None:
        connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
