from contextlib import closing

import pytest

from clapboard.recording.reader import open_recording
from tests.support.bag_formats import open_humble_db3, read_all_messages


@pytest.mark.parametrize("column", ["topic_id INTEGER", "timestamp INTEGER", "data BLOB"])
def test_row_that_violates_not_null_is_skipped_with_warning(tmp_path, bag, column):
    path = tmp_path / "bag.db3"
    with closing(open_humble_db3(bag, path)) as database, database:
        # As after corruption: a NULL in a column that rosbag2 declares NOT NULL.
        database.execute(f"UPDATE messages SET {column.split()[0]} = NULL WHERE id = 1")
        database.execute("PRAGMA writable_schema = ON")
        database.execute(f"UPDATE sqlite_master SET sql = replace(sql, '{column}', '{column} NOT NULL')")
    recording = open_recording(path)
    assert read_all_messages(recording) == sorted(bag.get_sorted_messages()[1:])
    assert "1 rows with a NULL value were skipped" in recording.warnings[0]
