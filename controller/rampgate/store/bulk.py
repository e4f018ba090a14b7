"""Statements on thousands of rows at once, in the form that each database takes fastest."""

from collections.abc import Callable, Sequence
from typing import Any

import msgspec
from sqlalchemy import Connection, Dialect, Executable, Table, bindparam, func, make_url, select
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement
from sqlalchemy.types import ARRAY, BigInteger, Boolean, Double, Integer, TypeDecorator

from rampgate.store.tables import Row

ROWS_A_STATEMENT = 20_000
"""Few enough that the largest batch stays inside the statement timeout."""

_PSYCOPG = make_url("postgresql+psycopg://").get_dialect()()


def table_of(model: type[Row]) -> Table:
    return Row.metadata.tables[str(model.__tablename__)]


def fetch_tuples(connection: Connection, query: Executable, **parameters: Any) -> list[Any]:
    """The driver's own rows. Wrapping thousands of them costs more than fetching them."""
    with connection.execute(query, parameters) as result:
        return list(result.cursor.fetchall())


class Upsert:
    """Writes tuples of the named columns. A row that exists gets the columns in `replace`."""

    def __init__(self, model: type[Row], columns: str, replace: str = "") -> None:
        self._table = table_of(model)
        self._names = columns.split()
        self._replace = replace.split()
        values: dict[str, Any] = {name: bindparam(name) for name in self._names}
        each = self._on_conflict(sqlite.insert(self._table).values(values))
        compiled = each.compile(dialect=sqlite.dialect())
        assert compiled.positiontup == self._names, "name the columns in the table's order"
        self._for_each_row = str(compiled)
        types = {name: self._table.c[name].type for name in self._names}
        arrays = (func.unnest(bindparam(name, type_=ARRAY(types[name]))) for name in self._names)
        whole = postgresql.insert(self._table).from_select(self._names, select(*arrays))
        self._from_arrays = str(self._on_conflict(whole).compile(dialect=_PSYCOPG))
        self._numeric = {name for name in types if isinstance(types[name], Integer | Double)}
        for name in types.keys() - self._numeric:  # Binary arrays need no quoting.
            self._from_arrays = self._from_arrays.replace(f"%({name})s", f"%({name})b")

    def __call__(self, connection: Connection, rows: Sequence[tuple[Any, ...]]) -> None:
        for start in range(0, len(rows), ROWS_A_STATEMENT):
            self._write(connection, rows[start : start + ROWS_A_STATEMENT])

    def _write(self, connection: Connection, rows: Sequence[tuple[Any, ...]]) -> None:
        if connection.dialect.name == "sqlite":
            connection.exec_driver_sql(self._for_each_row, rows)
            return
        arrays = {
            name: _array(values) if name in self._numeric else list(values)
            for name, values in zip(self._names, zip(*rows, strict=True), strict=True)
        }
        connection.exec_driver_sql(self._from_arrays, arrays)

    def _on_conflict(self, insert: Any) -> Any:
        if not self._replace:
            return insert.on_conflict_do_nothing()
        return insert.on_conflict_do_update(
            index_elements=list(self._table.primary_key),
            set_={name: insert.excluded[name] for name in self._replace},
        )


def _array(numbers: Sequence[float | None]) -> str:
    """PostgreSQL's array literal is JSON's with other brackets, and ten times faster to make so."""
    return f"{{{msgspec.json.encode(numbers)[1:-1].decode()}}}"


class _Numbers(TypeDecorator[Sequence[int]]):
    impl = ARRAY(BigInteger)
    cache_ok = True

    def bind_processor(self, dialect: Dialect) -> Callable[[Any], str]:
        if dialect.name == "sqlite":
            return lambda numbers: msgspec.json.encode(numbers).decode()
        return _array


class among(FunctionElement[bool]):
    """`column IN (...)` for any number of integers, passed as the named parameter."""

    type = Boolean()
    inherit_cache = True
    _is_implicitly_boolean = True

    def __init__(self, column: Any, parameter: str) -> None:
        super().__init__(column, bindparam(parameter, type_=_Numbers()))


@compiles(among)
def _among(element: among, compiler: SQLCompiler, **options: Any) -> str:
    column, numbers = (compiler.process(part, **options) for part in element.clauses)
    if compiler.dialect.name == "sqlite":
        return f"{column} IN (SELECT value FROM json_each({numbers}))"
    return f"{column} = ANY({numbers})"
