// Attention of queries that are first scaled to unit length.
attn.graph @normalized(%q: [B, H, M, 64] f16, %k: [B, H, N, 64] f16, %v: [B, H, N, 64] f16) {
  %squares = attn.map %q : [B, H, M, 64] f16 -> f32 {
  ^bb0(%x: f32):
    %r = arith.mulf %x, %x : f32
    attn.yield %r : f32
  }
  %sum = attn.sum %squares : [B, H, M, 64] f32
  %unit = attn.map %q, %sum : [B, H, M, 64] f16, [B, H, M, 1] f32 -> f16 {
  ^bb0(%x: f32, %y: f32):
    %inverse = math.rsqrt %y : f32
    %r = arith.mulf %x, %inverse : f32
    attn.yield %r : f32
  }
  %s = attn.matmul %unit, %k transpose_b : [B, H, M, 64] f16, [B, H, N, 64] f16
  %p = attn.softmax %s : [B, H, M, N] f32
  %o = attn.matmul %p, %v : [B, H, M, N] f32, [B, H, N, 64] f16
  %out = attn.cast %o : [B, H, M, 64] f32 to f16
  attn.return %out : [B, H, M, 64] f16
}
