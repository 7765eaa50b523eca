"""What a process knows about the other MPI ranks, from the environment variables that mpirun or srun sets."""

import glob
import os
import sys
import traceback

import jax

from gradlib._core.machine import core_count

# The number of ranks under Open MPI, MPICH or Intel MPI, MVAPICH, and Slurm. Slurm's value can look like 4(x2),3.
_ON_THIS_NODE = "OMPI_COMM_WORLD_LOCAL_SIZE MPI_LOCALNRANKS MV2_COMM_WORLD_LOCAL_SIZE SLURM_STEP_TASKS_PER_NODE"
_PLACE_ON_THIS_NODE = "OMPI_COMM_WORLD_LOCAL_RANK MPI_LOCALRANKID MV2_COMM_WORLD_LOCAL_RANK SLURM_LOCALID"
_IN_ALL = "OMPI_COMM_WORLD_SIZE PMI_SIZE MV2_COMM_WORLD_SIZE SLURM_STEP_NUM_TASKS"


def own_cores() -> int:
    """The number of cores that this rank is bound to, but no more than its share of the cores on the node."""
    cores = launcher = core_count()
    if hasattr(os, "sched_getaffinity"):
        launcher = len(os.sched_getaffinity(os.getppid()) | os.sched_getaffinity(0))
    return max(1, min(cores, launcher // _rank_count(_ON_THIS_NODE)))


def share_the_node() -> None:
    """Keeps JAX to this rank's cores and card. It must be called before JAX first computes."""
    limit_xla_threads()
    take_a_card()


def limit_xla_threads() -> None:
    """Keeps XLA from starting a thread for every core of the node."""
    if own_cores() < core_count():
        os.environ.setdefault("PJRT_NPROC", str(own_cores()))


def take_a_card() -> None:
    """The ranks of a node take its cards in turn, by the rule of LAMMPS's Kokkos package."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # other ranks or Kokkos may use the card too
    place, cards = _number(_PLACE_ON_THIS_NODE), _card_count()
    has_company = place > 0 or _rank_count(_ON_THIS_NODE) > 1
    # It is too late to change CUDA_VISIBLE_DEVICES if Kokkos or MPI has started CUDA. JAX's setting counts within it.
    if has_company and cards > 1 and jax.config.read("jax_cuda_visible_devices") == "all":
        jax.config.update("jax_cuda_visible_devices", str(place % cards))


def _card_count() -> int:
    """JAX cannot be asked, as it would open every card to answer."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return len(glob.glob("/dev/nvidia[0-9]*"))
    return len(visible.strip(", ").split(","))


def abort_if_parallel() -> None:
    """Ends the job after an error on one rank. LAMMPS would wait for ever for the other ranks to report it too."""
    if _rank_count(_IN_ALL) > 1:
        traceback.print_exc()
        sys.stderr.flush()
        os._exit(1)  # the launcher then ends the other ranks


def _rank_count(names: str) -> int:
    return max(1, _number(names))


def _number(names: str) -> int:
    """The value of the first of these variables that is set, or else 0."""
    value = next((os.environ[name] for name in names.split() if name in os.environ), "")
    return int(first) if (first := value.replace("(", ",").partition(",")[0]).isdigit() else 0
