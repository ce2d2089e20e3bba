"""Recipes, straight-through gradients and linear layers."""
