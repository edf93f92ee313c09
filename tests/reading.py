"""One table, from its source to its values."""

from svdstack.io.options import DEFAULT_OPTIONS
from svdstack.io.rows import read_rows
from svdstack.io.schema import resolve
from svdstack.io.schema.roles import check_names_exist
from svdstack.io.table import read_table


def read(source, purpose, options=DEFAULT_OPTIONS):
    table = read_table(source, purpose, options)
    check_names_exist([table], options.columns, "--columns")
    return read_rows(resolve(table, purpose, options))
