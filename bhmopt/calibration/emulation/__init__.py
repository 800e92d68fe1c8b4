"""Emulators of simulators that cannot be traced: running them, fitting their runs, and choosing more."""
