import importlib
import importlib.util
import sys
import uuid
from importlib.machinery import SourceFileLoader

import pytest

from robust_tpu.base.imports import after_import, before_import


@pytest.fixture
def name(tmp_path, monkeypatch):
    """A module name that nothing has imported, to be found in tmp_path."""
    monkeypatch.syspath_prepend(str(tmp_path))
    return f"module_{uuid.uuid4().hex}"


def test_callbacks_run_once_in_order_around_the_module(name, tmp_path, capsys):
    (tmp_path / f"{name}.py").write_text("print('body'); value = 'after'")
    before_import(name, lambda: print("before"))
    after_import(name, lambda module: print(module.value))
    after_import(name, lambda module: print("later"))
    assert name not in sys.modules
    importlib.reload(importlib.import_module(name))
    assert capsys.readouterr().out.split() == ["before", "body", "after", "later", "body"]


def test_a_module_that_is_already_imported_gets_only_the_later_callback():
    seen = []
    before_import("sys", lambda: seen.append("before"))
    after_import("sys", seen.append)
    assert seen == [sys]


def test_the_module_never_sees_another_loader(name, tmp_path):
    (tmp_path / f"{name}.py").write_text("loaders = [__loader__, __spec__.loader]")
    after_import(name, lambda module: None)
    module = importlib.import_module(name)
    loaders = [*module.loaders, module.__loader__, module.__spec__.loader]
    assert {type(loader) for loader in loaders} == {SourceFileLoader}


def test_looking_for_a_module_is_not_importing_it(name, tmp_path):
    (tmp_path / f"{name}.py").write_text("value = 1")
    seen = []
    before_import(name, lambda: seen.append("before"))
    assert importlib.util.find_spec(name).loader.get_source(name) == "value = 1"
    assert seen == []
    importlib.import_module(name)
    assert seen == ["before"]


def test_a_missing_or_failing_module_keeps_its_callback_for_the_import_that_works(name, tmp_path):
    seen = []
    after_import(name, seen.append)
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module(name)
    (tmp_path / f"{name}.py").write_text("1 / 0")
    importlib.invalidate_caches()
    with pytest.raises(ZeroDivisionError):
        importlib.import_module(name)
    (tmp_path / f"{name}.py").write_text("fixed = True")
    assert [importlib.import_module(name)] == seen


def test_namespace_packages_and_their_modules_have_callbacks_too(name, tmp_path):
    (tmp_path / name).mkdir()
    (tmp_path / name / "part.py").touch()
    seen = []
    after_import(name, seen.append)
    after_import(f"{name}.part", seen.append)
    importlib.import_module(f"{name}.part")
    assert [module.__name__ for module in seen] == [name, f"{name}.part"]
    assert "NamespaceLoader" in type(seen[0].__spec__.loader).__name__
