"""Whole models: finding their products, and running them as layers."""
