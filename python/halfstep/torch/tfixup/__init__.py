"""T-Fixup (Huang et al., 2020): train a Transformer with no LayerNorm and no warmup."""
