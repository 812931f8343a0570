"""Figures 3 and 4: what happened during DeGRPO training. Several runs overlay."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from ...errors import ThinklessError
from .figures import Plot, as_percent, colour, line_style, new_plot
from .folders import Folders, name_folders

History = list[dict[str, Any]]

TRAINING_PANELS = {
    "think_share": "Answers that think",
    "think/accuracy": "Accuracy of <think> answers",
    "short/accuracy": "Accuracy of <short> answers",
    "reward": "Reward",
    "think/length": "Tokens in a <think> answer",
    "short/length": "Tokens in a <short> answer",
    "think/reward": "Reward of <think> answers",
    "short/reward": "Reward of <short> answers",
}
ALL_RIGHT_SHORT = "all_right_short_groups"


def read_history(folder: Path) -> History:
    """The log of a finished run, or of the last checkpoint of one that is still going."""
    checkpoints = {
        int(step): path
        for path in folder.glob("checkpoint-*/trainer_state.json")
        if (step := path.parent.name.removeprefix("checkpoint-")).isdecimal()
    }
    paths = [*folder.glob("trainer_state.json"), *([checkpoints[max(checkpoints)]] if checkpoints else [])]
    if not paths:
        raise ThinklessError(f"{folder} has no trainer_state.json. Give the `output_dir` of a `thinkless rl` run.")
    history = max(map(_read_log, paths), key=len)
    if not series(history, "think_share"):
        raise ThinklessError(f"The log in {folder} has no think_share. Give the `output_dir` of a `thinkless rl` run.")
    return history


def _read_log(path: Path) -> History:
    try:
        rows = json.loads(path.read_bytes())["log_history"]
        keys = (*TRAINING_PANELS, ALL_RIGHT_SHORT)
        return [{"step": int(row["step"])} | {k: float(row[k]) for k in keys if row.get(k) is not None} for row in rows]
    except (ValueError, KeyError, TypeError) as error:
        raise ThinklessError(f"{path} is not a trainer's state ({error!r}). Give a checkpoint's folder.") from error


def series(history: History, key: str) -> dict[int, float]:
    """By step. A mode that no answer took has no value at that step."""
    return {row["step"]: row[key] for row in history if math.isfinite(row.get(key, math.nan))}


def read_runs(runs: Folders) -> dict[str, History]:
    return {name: read_history(folder) for name, folder in name_folders(runs).items()}


def plot_training(runs: Folders) -> Plot:
    """Figure 3: the think share, the reward, and each mode's accuracy and length."""
    histories = read_runs(runs)
    keys = list(TRAINING_PANELS)[:6]
    if not any(series(history, key) for history in histories.values() for key in keys if "accuracy" in key):
        keys = [key.replace("accuracy", "reward") for key in keys]  # custom rewards know no right and wrong
    return _plot_curves(histories, {key: TRAINING_PANELS[key] for key in keys})


def plot_all_right_short(runs: Folders) -> Plot:
    """Figure 4: the share of prompts whose answers are all short and all right."""
    return _plot_curves(read_runs(runs), {ALL_RIGHT_SHORT: "Prompts whose answers are all short and right"})


def _plot_curves(histories: Mapping[str, History], titles: Mapping[str, str]) -> Plot:
    keys = [key for key in titles if any(series(history, key) for history in histories.values())]
    if not keys:
        raise ThinklessError(f"No run logs {' or '.join(titles)}. Give runs trained with the paper's reward.")
    plot, panels = new_plot([titles[key] for key in keys], "Step")
    last_step = max(row["step"] for history in histories.values() for row in history)
    for key, panel in zip(keys, panels, strict=True):
        for index, history in enumerate(histories.values()):
            logged = series(history, key)
            steps = sorted(series(history, "think_share").keys() | logged.keys())
            values = np.array([logged.get(step, np.nan) for step in steps])
            panel.plot(steps, values, color=colour(index), alpha=0.22, linewidth=0.8, marker=".", markersize=2)
            panel.plot(steps, _smooth(values), linewidth=1.8, marker="o" * (len(steps) < 10), **line_style(index))
        panel.set_xlim(0, last_step * 1.02)
        panel.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
        if key.endswith("length"):
            panel.set_ylim(0, 1.08 * panel.get_ylim()[1])
        elif not key.endswith("reward"):
            top = min(1, max(0.05, panel.get_ylim()[1])) if key == ALL_RIGHT_SHORT else 1
            panel.set_ylim(-0.03 * top, 1.03 * top)
            as_percent(panel)
    plot.add_key([(Line2D([], [], linewidth=2.5, **line_style(index)), name) for index, name in enumerate(histories)])
    return plot


def _smooth(values: np.ndarray) -> np.ndarray:
    """A centred mean over a twentieth of the run. Gaps stay gaps, so a collapsed mode is not drawn as alive."""
    reach = len(values) // 40
    smooth = values.copy()
    for index in np.flatnonzero(~np.isnan(values)).tolist():
        smooth[index] = np.nanmean(values[max(0, index - reach) : index + reach + 1])
    return smooth
