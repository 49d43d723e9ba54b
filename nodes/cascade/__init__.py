"""The parts of FouriScaleHiresSampler that adapt its cascade to ComfyUI."""
