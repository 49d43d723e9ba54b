"""Upscaling tensors and files with a trained model."""
