"""Runs every benchmark that needs no data folder, each in a process of its own and on one thread.

The peers need `ipopt` on PATH.
"""

import os
import subprocess
import sys

TOPICS = ["decisions", "calibration", "gp", "equation_model", "network", "control", "solver", "sizes"]
TOPICS += ["identification", "kinetics", "emulation", "hda", "measures", "experiments"]

for topic in TOPICS:
    print(f"## {topic}\n", flush=True)
    one_thread = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1")
    subprocess.run([sys.executable, "-m", f"benchmarks.{topic}"], check=True, env=os.environ | one_thread)
