// Attention with heads of 256.
attn.graph @wide(
    %q: [B, H, M, 256] f16, %k: [B, H, N, 256] f16, %v: [B, H, N, 256] f16) {
  %s = attn.matmul %q, %k transpose_b : [B, H, M, 256] f16, [B, H, N, 256] f16
  %p = attn.softmax %s : [B, H, M, N] f32
  %o = attn.matmul %p, %v : [B, H, M, N] f32, [B, H, N, 256] f16
  %out = attn.cast %o : [B, H, M, 256] f32 to f16
  attn.return %out : [B, H, M, 256] f16
}
