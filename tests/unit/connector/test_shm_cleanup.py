"""What a killed engine leaves in /dev/shm, with a folder of the test's own in its place."""

import subprocess
import sys
from contextlib import contextmanager

from epd_connector.vllm_adapter.shm_cleanup import shm_cleanup

ENGINE = """
import mmap, sys
from pathlib import Path
from epd_connector.vllm_adapter.shm_cleanup import shm_cleanup

folder, mapped = Path(sys.argv[1]), []
for name in sys.argv[2:]:
    (folder / name).write_bytes(b"x")
    with (folder / name).open("r+b") as file:
        mapped.append(mmap.mmap(file.fileno(), 0))
with shm_cleanup(folder):
    print(flush=True)
    sys.stdin.read()
"""


@contextmanager
def engine(folder, *segments):
    with subprocess.Popen([sys.executable, "-c", ENGINE, folder, *segments], stdin=-1, stdout=-1) as process:
        process.stdout.readline()
        yield process


def names_after_a_start(folder):
    with shm_cleanup(folder):
        return {path.name for path in folder.iterdir()}


def test_the_next_start_removes_a_killed_engines_segments_and_no_others(tmp_path):
    (tmp_path / "psm_0000aaaa").write_text("of a program that has not mapped it just now")
    with engine(tmp_path, "psm_0000bbbb"):
        living = names_after_a_start(tmp_path)
        with engine(tmp_path, "psm_0000cccc", "vllm_mm_a-B_c", "of-a-library") as doomed:
            doomed.kill()
        assert names_after_a_start(tmp_path) == living | {"of-a-library"}
    assert {"psm_0000aaaa", "psm_0000bbbb"} < living


def test_an_engine_that_shuts_down_takes_its_note_along(tmp_path):
    with engine(tmp_path, "psm_0000bbbb"):
        assert len(list(tmp_path.iterdir())) == 2
    assert [path.name for path in tmp_path.iterdir()] == ["psm_0000bbbb"]


def test_a_note_cannot_name_other_files(tmp_path):
    (folder := tmp_path / "shm").mkdir()
    for path in tmp_path / "psm_00", folder / "precious":
        path.touch()
    (folder / "epd-segments-forged").write_text("../psm_00 precious")
    assert names_after_a_start(folder) == {"precious"}
    assert (tmp_path / "psm_00").exists()
