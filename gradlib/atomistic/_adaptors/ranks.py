"""What a process knows about the other MPI ranks, from its launcher's variables."""

import os
import sys
import traceback

from gradlib._core.machine import core_count

# Of Open MPI, of MPICH and Intel MPI, of MVAPICH, and of Slurm, whose value may go on as in 4(x2),3.
_ON_THIS_NODE = "OMPI_COMM_WORLD_LOCAL_SIZE MPI_LOCALNRANKS MV2_COMM_WORLD_LOCAL_SIZE SLURM_STEP_TASKS_PER_NODE"
_IN_ALL = "OMPI_COMM_WORLD_SIZE PMI_SIZE MV2_COMM_WORLD_SIZE SLURM_STEP_NUM_TASKS"


def own_cores() -> int:
    """Those that this rank is bound to, but no more than its share of its launcher's."""
    cores = launcher = core_count()
    if hasattr(os, "sched_getaffinity"):
        launcher = len(os.sched_getaffinity(os.getppid()) | os.sched_getaffinity(0))
    return max(1, min(cores, launcher // _count(_ON_THIS_NODE)))


def limit_xla_threads() -> None:
    """XLA reads this when JAX first computes. Left alone, it starts a thread for each core that it may run on."""
    if own_cores() < core_count():
        os.environ.setdefault("PJRT_NPROC", str(own_cores()))


def end_if_others_would_wait() -> None:
    """For an error in one rank's atoms. LAMMPS takes it for one on all ranks, and waits for the others for ever."""
    if _count(_IN_ALL) > 1:
        traceback.print_exc()
        sys.stderr.flush()
        os._exit(1)  # on which the launcher ends the others


def _count(names: str) -> int:
    value = next((os.environ[name] for name in names.split() if name in os.environ), "")
    return int(first) if (first := value.replace("(", ",").partition(",")[0]).isdigit() and int(first) else 1
