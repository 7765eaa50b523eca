import contextlib
import dataclasses

import jax
import pytest

from gradlib.atomistic._runtime.tuning import CPU, tuned


@pytest.fixture
def tune():
    """Changes entries of a tuning record for the rest of the test, so that a few atoms go the way of many."""
    with contextlib.ExitStack() as stack:
        yield lambda record=CPU, **changes: stack.enter_context(
            tuned(dataclasses.replace(record, **{"list_block_factor": 1} | changes))
        )


@pytest.fixture
def host_searches(monkeypatch):
    """Grows by one with each search on the host."""
    import vesin

    calls, search = [], vesin.NeighborList
    monkeypatch.setattr(vesin, "NeighborList", lambda **options: calls.append(1) or search(**options))
    return calls


@pytest.fixture
def compilations():
    """Grows by one with each compilation."""
    events = []

    def listen(event, *args, **kwargs):
        events.extend([event] if "backend_compile" in event else [])

    jax.monitoring.register_event_duration_secs_listener(listen)
    jax.jit(lambda x: x)(1.0)
    assert events, "the listener hears nothing"
    events.clear()
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)
