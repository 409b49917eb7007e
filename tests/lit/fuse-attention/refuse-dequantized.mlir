// RUN: attnc-opt %s --fuse-attention %{verify}
// Only attention's loads decode a cache.

attn.graph @g(%codes: [B, H, M, 64] i8) {
  // expected-error @below {{a dequantized tensor can only be gathered, scaled by head, and multiplied}}
  %t = attn.dequantize %codes : [B, H, M, 64] i8 to f16
  attn.return %t : [B, H, M, 64] f16
}
