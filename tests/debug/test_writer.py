import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from gradlib.debug import SummaryWriter, scalar_summary
from tests.debug.conftest import read_events

record = jax.jit(lambda x: scalar_summary("x", x))


def written(folder):
    events = read_events(folder)
    return [(e.step, e.value) for e in events.Scalars("x")] if events.Tags()["scalars"] else []


def test_one_compiled_function_follows_the_newest_writer_and_its_step(tmp_path):
    record(0.0)  # no writer yet
    with SummaryWriter(tmp_path / "outer") as outer:
        record(1.0)
        outer.set_step(5)
        record(2.0)
        record(2.5)
        with SummaryWriter(str(tmp_path / "new" / "inner")):
            record(3.0)
        record(4.0)
    record(5.0)
    jax.effects_barrier()
    assert written(tmp_path / "outer") == [(0, 1), (5, 2), (5, 2.5), (5, 4)]
    assert written(tmp_path / "new" / "inner") == [(0, 3)]


def test_writers_opened_within_one_second_keep_their_own_files(tmp_path):
    for value in range(3):
        with SummaryWriter(tmp_path):
            record(float(value))
    assert sorted(written(tmp_path)) == [(0, 0), (0, 1), (0, 2)]


def test_other_threads_write_too(log):
    def work(value):
        record(value)
        jax.effects_barrier()

    threads = [threading.Thread(target=work, args=(float(i),)) for i in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert log.scalars() == {"x": [(0, i) for i in range(4)]}


def test_an_error_closes_the_writer_and_keeps_what_was_written(tmp_path):
    with pytest.raises(KeyError), SummaryWriter(tmp_path) as writer:
        record(1.0)
        raise KeyError
    record(2.0)
    writer.close()
    assert written(tmp_path) == [(0, 1)]
    with pytest.raises(ValueError, match="closed"):
        writer.set_step(1)
    with pytest.raises(ValueError, match="closed"), writer:
        pass


def test_bad_folders_and_steps(log):
    (log.folder / "file").touch()
    with pytest.raises(NotADirectoryError, match="is a file"):
        SummaryWriter(log.folder / "file")
    with pytest.raises(ValueError, match="local folder"):
        SummaryWriter("scheme://bucket/run")
    with pytest.raises(TypeError, match="must be an integer"):
        log.writer.set_step(1.5)
    with pytest.raises(TypeError, match="was traced"):
        jax.eval_shape(log.writer.set_step, 1)


@pytest.mark.parametrize("module", ["PIL.Image", "tensorboardX.event_file_writer"])
def test_a_missing_extra_is_named(tmp_path, monkeypatch, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=r"pip install 'gradlib\[summaries\]'"):
        SummaryWriter(tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_nothing_optional_is_imported_until_a_writer_opens():
    script = """
import sys, numpy, jax, gradlib
gradlib.debug.image_summary("i", numpy.ones((1, 1, 1, 1)))
jax.effects_barrier()
assert not {"PIL", "tensorboardX", "tensorboard"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300)


def test_writers_on_one_folder_lose_nothing_in_turn_or_nested(tmp_path):
    reader = EventAccumulator(str(tmp_path))

    def write(step):
        scalar_summary("loss", 1.0, step=step)
        jax.effects_barrier()
        reader.Reload()

    for step in range(0, 12, 3):
        with SummaryWriter(tmp_path):
            write(step)
            with SummaryWriter(tmp_path):
                write(step + 1)
            write(step + 2)
    assert [event.step for event in reader.Scalars("loss")] == list(range(12))


def test_summaries_go_to_the_writer_that_was_entered(tmp_path):
    for value, writer in enumerate([SummaryWriter(tmp_path / name) for name in "ab"]):
        with writer:
            scalar_summary("loss", value)
    assert [[event.value for event in read_events(tmp_path / name).Scalars("loss")] for name in "ab"] == [[0], [1]]


def test_a_second_thread_cannot_take_the_summaries_of_the_first(tmp_path):
    spare = SummaryWriter(tmp_path / "spare")
    with SummaryWriter(tmp_path / "main"), ThreadPoolExecutor(1) as pool:
        for attempt in spare.__enter__, lambda: SummaryWriter(tmp_path / "other"):
            with pytest.raises(RuntimeError, match="MainThread has a writer open"):
                pool.submit(attempt).result()
    spare.close()
