import subprocess

from htserve.children import child_command, child_environment


def test_a_child_imports_what_its_parent_would_and_nothing_from_the_working_folder(tmp_path, monkeypatch):
    for place in "ours", "working":
        (tmp_path / place).mkdir()
        (tmp_path / place / "greeting.py").write_text(f"import os; print({place!r}, os.environ['WORD'])")
    monkeypatch.syspath_prepend(tmp_path / "ours")
    command, environment = child_command("greeting"), child_environment(WORD="hello")
    assert subprocess.check_output(command, env=environment, cwd=tmp_path / "working") == b"ours hello\n"
