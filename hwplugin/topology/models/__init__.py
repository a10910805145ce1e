"""Reads a model's config into the shapes and sizes that the planner needs."""
