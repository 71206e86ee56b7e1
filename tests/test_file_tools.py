"""The file tools, called by a model through a running service."""

import os
import re

import pytest

from perdure.testing import call


def test_write_read_patch_and_search(any_agent, tmp_path):
    path = str(tmp_path / "new" / "笔记.md")
    results = any_agent.play(
        call("write_file", path=path, content="one\n预算 two\n"),
        call("patch", path=path, old_string="one", new_string=r"\1 and \n"),
        call("read_file", path=path),
        call("search_files", pattern="预算", path=str(tmp_path)),
    )
    assert results[2:] == ["\\1 and \\n\n预算 two\n", f"{path}:2: 预算 two"]
    assert os.listdir(tmp_path / "new") == ["笔记.md"]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (b"a\nb\nc\n", b"x\ny\nz\nc\n"),
        (b"a\r\nb\r\nc\r\n", b"x\r\ny\r\nz\r\nc\r\n"),
        (b"a\rb\rc", b"x\ry\rz\rc"),
        (b"\xef\xbb\xbfa\r\nb", b"\xef\xbb\xbfx\r\ny\r\nz"),
        (b"top\na\r\nb\r\ncaf\xe9\n", b"top\nx\r\ny\r\nz\r\ncaf\xe9\n"),
    ],
)
def test_patch_keeps_line_ends_and_every_other_byte(agent, tmp_path, before, after):
    (file := tmp_path / "file").write_bytes(before)
    agent.play(call("patch", path=str(file), old_string="a\nb", new_string="x\ny\nz"))
    assert file.read_bytes() == after


def test_rewriting_a_file_keeps_its_line_ends_mode_and_link(agent, tmp_path):
    (file := tmp_path / "run.bat").write_bytes(b"\xef\xbb\xbfone\r\ntwo\r\n")
    file.chmod(0o750)
    (link := tmp_path / "link").symlink_to(file)
    read, _ = agent.play(
        call("read_file", path=str(link)), call("write_file", path=str(link), content="1\n2\n")
    )
    assert read == "one\ntwo\n"
    assert file.read_bytes() == b"\xef\xbb\xbf1\r\n2\r\n"
    assert file.stat().st_mode & 0o777 == 0o750 and link.is_symlink()


def test_patch_refuses_to_guess(agent, tmp_path):
    (file := tmp_path / "file").write_text("x x")
    missing, twice, unchanged, _ = agent.play(
        call("patch", path=str(file), old_string="y", new_string="z"),
        call("patch", path=str(file), old_string="x", new_string="z"),
        call("read_file", path=str(file)),
        call("patch", path=str(file), old_string="x", new_string="z", replace_all=True),
    )
    assert "is not in" in missing and "occurs 2 times" in twice
    assert (unchanged, file.read_text()) == ("x x", "z z")


def test_what_cannot_be_read_is_named(agent, tmp_path):
    (tmp_path / "image").write_bytes(b"\x89PNG\0\0" * 100)
    os.mkfifo(tmp_path / "pipe")
    expected = {
        "image": "binary",
        "pipe": "not a regular file",
        ".": "is a folder",
        "missing": "No such file",
        "a\0b": "NUL",
        "x" * 300: "name too long",
    }
    results = agent.play(*(call("read_file", path=f"{tmp_path}/{name}") for name in expected))
    for result, cause in zip(results, expected.values(), strict=True):
        assert result.startswith("Error: ") and cause in result


def test_what_cannot_be_written_is_named_and_left_alone(agent, tmp_path):
    (tmp_path / "file").write_text("kept")
    results = agent.play(
        *(call("write_file", path=f"{tmp_path}/{name}", content="x") for name in (".", "file/x", "new/"))
    )
    assert "is a folder" in results[0] and "Not a directory" in results[1] and "a folder" in results[2]
    assert os.listdir(tmp_path) == ["file"]


def test_escapes_for_other_encodings_are_not_written_back(agent, tmp_path):
    (file := tmp_path / "latin").write_bytes(b"caf\xe9 = 1\r")
    read, patched, written, _ = agent.play(
        call("read_file", path=str(file)),
        call("patch", path=str(file), old_string=r"caf\xe9 = 1", new_string="x"),
        call("write_file", path=str(file), content=r"caf\xe9 = 2"),
        call("write_file", path=str(file), content="a\nb\n"),
    )
    assert read == "caf\\xe9 = 1\n" and "not UTF-8" in patched and "not UTF-8" in written
    assert file.read_bytes() == b"a\rb\r"


def test_blank_content_does_not_erase_a_file(agent, tmp_path):
    (file := tmp_path / "notes").write_text("kept")
    assert "would erase" in agent.play(call("write_file", path=str(file), content=""))[0]
    assert file.read_text() == "kept"


def test_a_long_file_can_be_read_to_its_end_by_following_the_notes(agent, tmp_path):
    content = "short\n" * 2500 + "é" * 70_000 + "\nlast\n"
    (file := tmp_path / "long").write_text(content)
    pages, position = [], {}
    while True:
        [page] = agent.play(call("read_file", path=str(file), **position))
        text, _, note = page.partition("\n[There is more")
        pages.append(text)
        if not note:
            break
        position = {name: int(value) for name, value in re.findall(r"(\w+)=(\d+)", note)}
    assert len(pages) > 3 and "".join(pages) == content


def test_search_sees_what_version_control_would(agent, tmp_path):
    files = {".gitignore": "build/\r\n*.log\r\n", "src/.gitignore": "!keep.log\n", "src/blob": "needle\0"}
    files |= dict.fromkeys(
        ["src/a.py", "src/keep.log", "b.txt", "c.log", "build/d.py", ".git/e"], "x\nneedle\n"
    )
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(content)
    (tmp_path / "loop").symlink_to(tmp_path)
    results = agent.play(
        call("search_files", pattern="^need", path=str(tmp_path)),
        call("search_files", pattern="needle", path=str(tmp_path), file_glob="*.{py,ts}"),
        call("search_files", pattern="**/*.py", path=str(tmp_path), target="files"),
        call("search_files", pattern="needle", path=str(tmp_path / "build")),
        call("search_files", pattern="needle", path=str(tmp_path), limit=1),
        call("search_files", pattern="*.py", path=str(tmp_path)),
    )
    results = [result.replace(f"{tmp_path}/", "") for result in results]
    assert results[:4] == [
        "b.txt:2: needle\nsrc/a.py:2: needle\nsrc/keep.log:2: needle",
        "src/a.py:2: needle",
        "src/a.py",
        "build/d.py:2: needle",
    ]
    assert results[4].startswith("b.txt:2: needle\n[Only the first 1")
    assert "not a valid regex" in results[5]
