"""A simulated device, the calls and faults that it is given, and how well `verify` judges them."""
