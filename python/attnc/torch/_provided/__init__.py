"""FlashAttention's own modules, served by attnc, for code that can't be edited."""
