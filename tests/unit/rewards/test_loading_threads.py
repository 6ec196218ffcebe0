import sys

from rollgrove.rewards import loading


def test_another_thread_may_import_while_a_users_folder_is_put_first(tmp_path, monkeypatch):
    class NameThatImports(str):
        """Adds a module when it is looked at, as another thread may do at that moment."""

        def partition(self, separator):
            monkeypatch.setitem(sys.modules, "imported_meanwhile", sys)
            return super().partition(separator)

    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(loading, "_user_folders", [])
    monkeypatch.setitem(sys.modules, NameThatImports("looked_at"), sys)
    for folder in (tmp_path / "first", tmp_path / "second"):
        folder.mkdir()
        (folder / "neighbour.py").touch()
        loading._prefer_neighbours_in(folder)
    assert "imported_meanwhile" in sys.modules
    assert sys.path.index(str(tmp_path / "second")) < sys.path.index(str(tmp_path / "first"))
