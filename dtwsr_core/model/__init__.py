"""The DTWSR network and its layers."""
