import os

from clapboard.common.files.identity import FileIdentity


def test_identity_of_untouched_file_is_stable(tmp_path):
    (path := tmp_path / "file").write_text("one")
    identity = FileIdentity.from_path(path)
    path.read_text()
    assert FileIdentity.from_path(path) == identity


def test_identity_changes_after_edit_that_restores_size_and_mtime(tmp_path):
    (path := tmp_path / "file").write_text("one")
    status = path.stat()
    while path.stat().st_ctime_ns == status.st_ctime_ns:  # Waits for the next tick of the file clock.
        path.write_text("two")
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert FileIdentity.from_path(path) != FileIdentity.from_stat(status)


def test_identity_without_ctime_is_stable_across_hard_link_and_rename(tmp_path):
    (path := tmp_path / "file").write_text("one")
    identity = FileIdentity.from_path(path).clear_ctime()
    (tmp_path / "link").hardlink_to(path)
    assert FileIdentity.from_path(path.rename(tmp_path / "renamed")).clear_ctime() == identity


def test_identity_of_symlink_depends_on_follow_symlinks(tmp_path):
    (path := tmp_path / "file").write_text("one")
    (link := tmp_path / "link").symlink_to(path)
    assert FileIdentity.from_path(link) == FileIdentity.from_path(path)
    assert FileIdentity.from_path(link, follow_symlinks=False) != FileIdentity.from_path(path)
