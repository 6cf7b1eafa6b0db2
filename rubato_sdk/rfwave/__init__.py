"""RFWave, the multi-band rectified-flow vocoder of Liu, Dai and Wu (arXiv 2403.05010)."""
