"""A process that was forked while JAX was running has none of JAX's threads, and would hang. Here it is refused."""

import os

from gradlib._core.versions import backends_are_running


def _note_fork() -> None:
    global _is_forked_from_jax
    _is_forked_from_jax = backends_are_running()


_is_forked_from_jax = False
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def jax_can_run() -> bool:
    return not _is_forked_from_jax


def require_jax() -> None:
    if _is_forked_from_jax:
        raise RuntimeError(
            "JAX cannot run in a process that was forked after JAX had started; start the workers another way, "
            'as with multiprocessing.get_context("spawn").Pool()'
        )
