// Attention with no mask.
attn.graph @plain(%q: [B, H, M, 64] f16, %k: [B, H, N, 64] f16, %v: [B, H, N, 64] f16) {
  %s = attn.matmul %q, %k transpose_b : [B, H, M, 64] f16, [B, H, N, 64] f16
  %p = attn.softmax %s : [B, H, M, N] f32
  %o = attn.matmul %p, %v : [B, H, M, N] f32, [B, H, N, 64] f16
  %out = attn.cast %o : [B, H, M, 64] f32 to f16
  attn.return %out : [B, H, M, 64] f16
}
