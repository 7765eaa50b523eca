"""What a process knows about the other MPI ranks, from the environment variables that mpirun or srun sets."""

import os
import sys
import traceback

from gradlib._core.machine import core_count

# The number of ranks under Open MPI, MPICH or Intel MPI, MVAPICH, and Slurm. Slurm's value can look like 4(x2),3.
_ON_THIS_NODE = "OMPI_COMM_WORLD_LOCAL_SIZE MPI_LOCALNRANKS MV2_COMM_WORLD_LOCAL_SIZE SLURM_STEP_TASKS_PER_NODE"
_IN_ALL = "OMPI_COMM_WORLD_SIZE PMI_SIZE MV2_COMM_WORLD_SIZE SLURM_STEP_NUM_TASKS"


def own_cores() -> int:
    """The number of cores that this rank is bound to, but no more than its share of the cores on the node."""
    cores = launcher = core_count()
    if hasattr(os, "sched_getaffinity"):
        launcher = len(os.sched_getaffinity(os.getppid()) | os.sched_getaffinity(0))
    return max(1, min(cores, launcher // _rank_count(_ON_THIS_NODE)))


def limit_xla_threads() -> None:
    """Keeps XLA from starting a thread for every core of the node. It must be called before JAX first computes."""
    if own_cores() < core_count():
        os.environ.setdefault("PJRT_NPROC", str(own_cores()))


def abort_if_parallel() -> None:
    """Ends the job after an error on one rank. LAMMPS would wait for ever for the other ranks to report it too."""
    if _rank_count(_IN_ALL) > 1:
        traceback.print_exc()
        sys.stderr.flush()
        os._exit(1)  # the launcher then ends the other ranks


def _rank_count(names: str) -> int:
    value = next((os.environ[name] for name in names.split() if name in os.environ), "")
    return int(first) if (first := value.replace("(", ",").partition(",")[0]).isdigit() and int(first) else 1
