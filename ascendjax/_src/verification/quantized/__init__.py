"""The verdict on a quantizer kernel: its scales, its codes, and why they are wrong."""
