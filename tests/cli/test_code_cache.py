import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import hypothesis
import hypothesis.strategies as st
import jax
import pytest

from gradlib._core import machine
from gradlib.cli import code_cache
from gradlib.cli.code_cache import CodeFolder

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the folders and permissions are those of Linux")

# In place of `gradlib ops`, a command that compiles one program and prints its result and the cache's hits.
COMMAND = """
import sys
from gradlib.cli import main, ops

def run(args):
    import jax

    events = []
    jax.monitoring.register_event_listener(lambda name, **_: events.append(name))
    print(jax.jit(lambda x: 6 * x)(7), events.count("/jax/compilation_cache/cache_hits"))

ops.run = run
sys.exit(main())
"""


def command(home, **variables):
    environment = {name: value for name, value in os.environ.items() if "CACHE" not in name}
    environment |= {"XDG_CACHE_HOME": str(home), **variables}
    done = subprocess.run([sys.executable, "-c", COMMAND, "ops"], env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_a_second_command_loads_what_the_first_compiled_and_an_entry_that_jax_cannot_load_is_no_noise(tmp_path):
    assert [command(tmp_path), command(tmp_path)] == ["42 0\n", "42 1\n"]
    [entry] = (tmp_path / "gradlib").iterdir()
    assert [path.stat().st_mode & 0o777 for path in (entry.parent, entry)] == [0o700, 0o600]
    entry.write_bytes(code_cache._checksum(entry, b"no program") + b"no program")
    assert command(tmp_path, JAX_COMPILATION_CACHE_MAX_SIZE="1") == "42 0\n"
    assert not entry.exists()


@pytest.fixture
def settings(tmp_path, monkeypatch):
    """JAX's settings as in a new process, whose user has `tmp_path` as the cache folder."""
    monkeypatch.delenv("GRADLIB_NO_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    values = {**jax.config.values, "jax_compilation_cache_dir": None, "jax_enable_compilation_cache": True}
    monkeypatch.setattr(code_cache, "jax", type("jax", (), {"config": type("config", (), {"values": values})}))
    return values


@pytest.mark.parametrize("change", [{"jax_compilation_cache_dir": "mine"}, {"jax_enable_compilation_cache": False}, {}])
def test_the_users_settings_and_the_variable_turn_it_off(tmp_path, monkeypatch, settings, change):
    settings |= change
    monkeypatch.setenv("GRADLIB_NO_CACHE", "0" if change else "1")
    assert code_cache._users_folder() is None and not list(tmp_path.iterdir())


def test_a_folder_that_cannot_be_made_or_that_others_can_write_is_not_used(tmp_path, monkeypatch, settings):
    assert code_cache._users_folder() is not None
    (tmp_path / "gradlib").chmod(0o770)
    assert code_cache._users_folder() is None
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert code_cache._users_folder() is None


def test_a_command_that_is_called_as_a_function_changes_no_setting(gradlib):
    before = dict(jax.config.values)
    assert gradlib("ops", "gather").status == 0
    assert dict(jax.config.values) == before


@hypothesis.given(code=st.binary(min_size=1), place=st.integers(0), is_cut=st.booleans())
def test_a_damaged_entry_is_never_given_out_and_is_written_again(tmp_path_factory, code, place, is_cut):
    folder = CodeFolder(path := tmp_path_factory.mktemp("cache"), 2**20)
    folder.put("key", code)
    [entry] = path.iterdir()
    data = bytearray(entry.read_bytes())
    data[place % len(data)] ^= 1
    entry.write_bytes(data[: place % len(data)] if is_cut else data)
    assert folder.get("key") is None
    folder.put("key", code)
    assert folder.get("key") == code


def test_an_entry_that_another_user_could_have_written_is_never_given_out(tmp_path, monkeypatch):
    folder = CodeFolder(tmp_path, 2**20)
    folder.put("key", b"code")
    [entry] = tmp_path.iterdir()
    entry.chmod(0o602)
    assert folder.get("key") is None
    entry.chmod(0o600)
    assert folder.get("key") == b"code"
    monkeypatch.setattr(os, "geteuid", lambda: entry.stat().st_uid + 1)
    assert folder.get("key") is None


def test_a_full_disk_and_a_deleted_folder_are_no_error(tmp_path):
    folder, limits = CodeFolder(tmp_path / "cache", 2**20), resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN  # so a write beyond the limit raises OSError
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        folder.put("key", bytes(1000))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert folder.get("key") is None
    Path(tmp_path, "cache").rename(tmp_path / "gone")
    folder.put("key", b"code")
    folder.trim()
    assert folder.get("key") is None


def test_code_is_shared_only_by_machines_with_the_same_instructions_and_number_of_cores(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "_CPU_INFO", tmp_path / "cpuinfo")

    def on(flags="sse2 avx512f", cores=4, megahertz=2000):
        (tmp_path / "cpuinfo").write_text(f"processor\t: 0\ncpu MHz\t\t: {megahertz}\nflags\t\t: {flags}\n\n")
        monkeypatch.setattr(machine, "core_count", lambda: cores)
        return CodeFolder(tmp_path / "cache", 2**20)

    on().put("key", b"code")
    assert [folder.get("key") for folder in (on(megahertz=3000), on("sse2"), on(cores=1))] == [b"code", None, None]


def test_the_entries_that_were_used_longest_ago_make_room(tmp_path):
    folder, code = CodeFolder(tmp_path, 350_000), bytes(100_000)
    for time, key in enumerate("abcde"):
        folder.put(key, code)
        os.utime(folder._entry(key), (time, time))
    folder.get("a")
    folder.trim()
    assert [key for key in "abcde" if folder.get(key)] == ["a", "d", "e"]
