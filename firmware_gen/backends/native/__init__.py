"""The native backend: the model is compiled ahead of time into a static schedule of kernel calls."""
