"""What this process may use of its machine, which may be a container's slice of one, shared with other jobs."""

import math
import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

JOBS_VARIABLE = "DEFECTDET_JOBS"  # how many runs share the machine; `reproduce --jobs` sets it
CONTROL_GROUPS = Path("/sys/fs/cgroup")
OWN_GROUPS = Path("/proc/self/cgroup")
MOUNTS = Path("/proc/self/mounts")
SHARED_MEMORY = Path("/dev/shm")


def sharers() -> int:
    """The training processes on this machine: the ranks of each run, times the runs."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1)) * jobs()


def jobs() -> int:
    return int(os.environ.get(JOBS_VARIABLE, 1))


def core_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [math.ceil(quota / period) for quota, period in _limits("cpu.max")]
    return min([cores, *quotas])


def memory_bytes() -> float:
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else math.inf
    limits = [*_limits("memory.max"), *_limits("memory.limit_in_bytes", "memory")]  # control groups 2 and 1
    return min([physical, *(limit for (limit,) in limits)])


def free_shared_bytes() -> float:
    """Docker gives a container only 64 MB of it."""
    return shutil.disk_usage(SHARED_MEMORY).free if SHARED_MEMORY.is_dir() else math.inf


def free_disk_bytes(folder: Path) -> int:
    """Zero where that cannot be told, or the folder is really in memory, as /tmp often is."""
    if not (MOUNTS.exists() and folder.is_dir()):
        return 0
    kinds = {Path(point): kind for _, point, kind, *_ in map(str.split, os.fsdecode(MOUNTS.read_bytes()).splitlines())}
    kind = next((kinds[point] for point in (folder.resolve(), *folder.resolve().parents) if point in kinds), "")
    return 0 if kind in ("tmpfs", "ramfs") else shutil.disk_usage(folder).free


def driver_cuda_version() -> tuple[int, int] | None:
    """The newest CUDA that NVIDIA's driver supports, if there is a driver with a card."""
    try:
        report = subprocess.run(["nvidia-smi"], capture_output=True, text=True, timeout=30, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    found = re.search(r"CUDA.*Version: *(\d+)\.(\d+)", report)
    return (int(found[1]), int(found[2])) if found else None


def _limits(name: str, controller: str = "") -> Iterator[list[int]]:
    """The numbers in a file of this process's control group and of each group above it, where they set a limit."""
    lines = OWN_GROUPS.read_text("utf-8").splitlines() if OWN_GROUPS.exists() else []
    for _, controllers, group in (line.split(":", 2) for line in lines):
        if controller not in controllers.split(","):
            continue
        own_group = Path(group.lstrip("/"))
        for folder in (own_group, *own_group.parents):
            file = CONTROL_GROUPS / controller / folder / name
            words = file.read_text("utf-8").split() if file.exists() else ["max"]
            if words[0] != "max":
                yield [int(word) for word in words]
