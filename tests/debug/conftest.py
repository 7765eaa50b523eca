import jax
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from gradlib.debug import SummaryWriter


def read_events(folder):
    """All that TensorBoard's own reader finds in `folder`."""
    return EventAccumulator(
        str(folder), size_guidance=dict.fromkeys(["scalars", "tensors", "histograms", "images"], 0)
    ).Reload()


class Log:
    def __init__(self, folder):
        self.folder, self.writer = folder, SummaryWriter(folder)

    def read(self):
        self.writer.flush()
        return read_events(self.folder)

    def scalars(self):
        events = self.read()
        return {tag: sorted((e.step, e.value) for e in events.Scalars(tag)) for tag in events.Tags()["scalars"]}


@pytest.fixture
def log(tmp_path):
    """An open writer, and a way to read back what it has written."""
    log = Log(tmp_path)
    with log.writer:
        yield log


@pytest.fixture
def printed(capsys):
    def lines():
        jax.effects_barrier()
        return capsys.readouterr().out.splitlines()

    return lines
