"""The model of a plant over time, which learning and control share."""

from bhmopt.dynamics.system import System

__all__ = ["System"]
