// RUN: attnc-opt %s %{verify}
// Codes are widened or turned over into buffers, before a kernel multiplies them.

attn.graph @g(%v: [B, H, N, 64] f16) {
  %wide = tile.buffer : [B, H, N, 64] f16
  // expected-error @below {{needs an attn.dequantize}}
  tile.widen %v to %wide : [B, H, N, 64] f16, [B, H, N, 64] f16
  attn.return %wide : [B, H, N, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %v: [B, H, N, 64] f8E4M3FN) {
  %turned = tile.buffer : [B, H, 64, 128] f8E4M3FN
  // expected-error @below {{into a buffer of blocks}}
  tile.transpose %v to %turned : [B, H, N, 64] f8E4M3FN, [B, H, 64, 128] f8E4M3FN
  attn.return %q : [B, H, M, 64] f16
}
