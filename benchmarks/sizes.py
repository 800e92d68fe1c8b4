"""CPU time and peak memory of every public call at three sizes, on Linux.

`python -m benchmarks.sizes control` runs one job of `sizes_problems.py`.
"""

import multiprocessing
import re
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.sizes_problems import JOBS
from benchmarks.timing import print_table, seconds


def measure(job, size):
    """Each call's CPU seconds, and the most megabytes that the process held during it."""
    costs = {}

    def step(name, work):
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        start = time.process_time()
        result = work()
        elapsed = time.process_time() - start
        peak = re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())
        costs[name] = elapsed, int(peak[1]) // 1024
        return result

    job(step, *size)
    return costs


def table(job):
    """The smallest size runs twice, so that imports are not timed."""
    sizes = JOBS[job][1]
    _, small, usual, large = (measure(job, size) for size in [sizes[0], *sizes])
    return [
        [
            name,
            *(f"{float(f'{each[name][0]:.2g}'):g} s, {each[name][1]} MB" for each in (small, usual, large)),
            f"{large[name][0] / usual[name][0]:.1f}",
        ]
        for name in small
    ]


def import_time():
    parts = "pyomo.environ, pandas, scipy.linalg, scipy.optimize, scipy.sparse, scipy.special"
    ours, theirs = (
        seconds(
            lambda names=names: subprocess.run([sys.executable, "-c", f"import {names}"], check=True),
            repeats=9,
        )
        for names in ("bhmopt", parts)
    )
    print_table(
        ["`import bhmopt` s", "Pyomo, pandas and SciPy's parts s", "Ratio"], [[ours, theirs, ours / theirs]]
    )


if __name__ == "__main__":
    for job, (meaning, sizes) in JOBS.items():
        if job.__name__ in (sys.argv[1:] or [job.__name__]):
            with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
                rows = pool.submit(table, job).result()
            print_table([meaning, *(", ".join(map(str, size)) for size in sizes), "Growth"], rows)
    if "import" in (sys.argv[1:] or ["import"]):
        import_time()
