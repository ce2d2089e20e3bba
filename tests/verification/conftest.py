import sys
from pathlib import Path

# The campaign's simulated device, which shares no code with the library, is these tests' oracle.
sys.path.insert(0, str(Path(__file__).parents[2] / "scripts"))
