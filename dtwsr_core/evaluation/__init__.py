"""Quality metrics. This module imports nothing, because torchvision is optional."""
