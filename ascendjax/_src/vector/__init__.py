"""The vector unit: masked and strided instructions, their addressing, and the unified buffer."""
