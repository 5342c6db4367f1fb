"""The rows of a Parquet file, a few at a time."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import IO, Any

import pyarrow
import pyarrow.parquet

from accumax.slm.data.containers import LONGEST_RECORD, READ_AHEAD, Records, too_long
from accumax.slm.errors import UserError, raise_if_the_machines


def parquet_records(file: IO[bytes], path: Path, wanted: Collection[str]) -> Records:
    """Reads only the `wanted` columns, in any letter case. The others come as `None`."""
    try:
        # By default, a whole group of rows is read at once, and that can be the whole file.
        table = pyarrow.parquet.ParquetFile(
            file, buffer_size=READ_AHEAD, pre_buffer=False, page_checksum_verification=True
        )
        unread = dict.fromkeys(table.schema_arrow.names)
        columns = [name for name in unread if name.strip().lower() in wanted]
        number = 0
        for group in range(table.num_row_groups):
            row_bytes = _mean_row_bytes(table.metadata.row_group(group), columns)
            if row_bytes > 4 * LONGEST_RECORD:  # Known before a byte is unpacked.
                too_long(f"{path}, row {number + 1} or soon after")
            rows = max(min(READ_AHEAD // (row_bytes + 1), 64), 1)
            for batch in table.iter_batches(rows, [group], columns, use_threads=False):
                kind = pyarrow.struct(batch.schema)
                for row in batch.to_pylist() or [{}] * len(batch):
                    number += 1
                    if _characters(row) > LONGEST_RECORD:
                        too_long(f"{path}, row {number}")
                    yield f"{path}, row {number}", unread | _as_json(row, kind)
    except (pyarrow.ArrowException, OSError, UnicodeError, json.JSONDecodeError) as error:
        raise_if_the_machines(error, f"Reading {path}")
        raise UserError(
            f"{path} is damaged or is not Parquet ({str(error).rstrip('.')}). Save it again."
        ) from error


def _mean_row_bytes(group: Any, columns: list[str]) -> int:
    chunks = map(group.column, range(group.num_columns))
    read = (chunk for chunk in chunks if chunk.path_in_schema.split(".")[0] in columns)
    return sum(chunk.total_uncompressed_size for chunk in read) // max(group.num_rows, 1)


def _as_json(value: Any, kind: pyarrow.DataType) -> Any:
    """A value of the type `kind`, as a JSON file would hold it."""
    if value is None:
        return None
    if isinstance(kind, pyarrow.JsonType):
        return json.loads(value)
    if isinstance(kind, pyarrow.MapType):
        return {str(key): _as_json(item, kind.item_type) for key, item in value}
    if isinstance(kind, pyarrow.StructType):
        # Every object of a column has the same keys, with null for the absent.
        return {k: _as_json(item, kind[k].type) for k, item in value.items() if item is not None}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_as_json(item, kind.value_type) for item in value]
    return value


def _characters(value: Any) -> int:
    if isinstance(value, dict | list | tuple):
        return sum(map(_characters, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str) else 1
