attn.graph @g(%q: [B, 8, M, 64] bf16, %k: [B, 1, N, 64] bf16, %w: [B, 8, M, 1] f32) -> (indices) {
  %shared = attn.repeat_heads %k by 8 : [B, 1, N, 64] bf16
  %s = attn.matmul %q, %shared transpose_b : [B, 8, M, 64] bf16, [B, 8, N, 64] bf16
  %terms = attn.map %s, %w : [B, 8, M, N] f32, [B, 8, M, 1] f32 -> f32 {
  ^bb0(%x: f32, %weight: f32):
    %zero = arith.constant 0.0 : f32
    %relu = arith.maximumf %x, %zero : f32
    %term = arith.mulf %relu, %weight : f32
    attn.yield %term : f32
  }
  %total = attn.sum_heads %terms by 8 : [B, 8, M, N] f32
  %values, %indices = attn.top_k %total count 20 sorted : [B, 1, M, N] f32
  attn.return %indices : [B, 1, M, 20] i32
}
