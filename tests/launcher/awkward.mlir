// Names that mean something in C, conditions, and a scalar with no default.
attn.graph @awkward(
    %float: [while, H, M, 64] bf16,
    %a.b: [while, H, N, 64] bf16,
    %a_b: [while, H, N, 64] bf16,
    %stamp: f32 {default = 0.125, positive},
    %errno: f32)
    -> (INLINE) requires ["N % 16 != 2", "%errno < 1000 * M"] {
  %products = attn.matmul %float, %a.b transpose_b : [while, H, M, 64] bf16, [while, H, N, 64] bf16
  %scores = attn.map %products : [while, H, M, N] f32 -> f32 {
  ^bb0(%s: f32):
    %scaled = arith.mulf %s, %stamp : f32
    %capped = arith.minimumf %scaled, %errno : f32
    attn.yield %capped : f32
  }
  %weights = attn.softmax %scores : [while, H, M, N] f32
  %mixed = attn.matmul %weights, %a_b : [while, H, M, N] f32, [while, H, N, 64] bf16
  %out = attn.cast %mixed : [while, H, M, 64] f32 to bf16
  attn.return %out : [while, H, M, 64] bf16
}
