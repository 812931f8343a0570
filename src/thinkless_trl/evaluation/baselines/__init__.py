"""The paper's baselines: model merging, CoT-Valve and routers."""
