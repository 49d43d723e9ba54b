"""Small trained diffusion models, their data and their evaluation."""
