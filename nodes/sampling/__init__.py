"""The model patches, inside ComfyUI's sampler.

FouriScale: `wrappers` handles a run, `run_plan` says what happens at each step, `call_planner`
selects a plan for each model call, and `unet_patch` and `structure_branch` carry it out.
"""
