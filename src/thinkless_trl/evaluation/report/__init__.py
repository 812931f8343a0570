"""One page from run and evaluation folders, and its plots as functions."""

from .evaluation_plots import plot_dial, plot_think_probability
from .training_plots import plot_all_right_short, plot_training
from .writer import save_dial, write_report

__all__ = ["plot_all_right_short", "plot_dial", "plot_think_probability", "plot_training", "save_dial", "write_report"]
