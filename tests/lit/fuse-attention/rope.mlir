// RUN: attnc-opt %s --fuse-attention | FileCheck %s %{no-other-passes}
// A rotation of the queries is one attn.rows before the attention.

// CHECK: %[[ROTATED:.+]] = attn.rows [] : [B, H, M, 64] f16
// CHECK-DAG: attn.lookup %cos
// CHECK-DAG: attn.lookup %sin
// CHECK: attn.attention softmax %[[ROTATED]], %k, %v

attn.graph @g(
    %q: [B, H, M, 64] f16,
    %k: [B, H, N, 64] f16,
    %v: [B, H, N, 64] f16,
    %cos: [1, 1, M, 64] f32, %sin: [1, 1, M, 64] f32) {
  %low = attn.slice %q from 0 count 32 : [B, H, M, 64] f16
  %high = attn.slice %q from 32 count 32 : [B, H, M, 64] f16
  %swapped = attn.concat %high, %low : [B, H, M, 32] f16, [B, H, M, 32] f16
  %rotated = attn.map %q, %cos, %swapped, %sin
      : [B, H, M, 64] f16, [1, 1, M, 64] f32, [B, H, M, 64] f16, [1, 1, M, 64] f32 -> f16 {
  ^bb0(%x: f32, %y: f32, %z: f32, %w: f32):
    %across = arith.mulf %z, %w : f32
    %r = math.fma %x, %y, %across : f32
    attn.yield %r : f32
  }
  %s = attn.matmul %rotated, %k transpose_b : [B, H, M, 64] f16, [B, H, N, 64] f16
  %p = attn.softmax %s : [B, H, M, N] f32
  %o = attn.matmul %p, %v : [B, H, M, N] f32, [B, H, N, 64] f16
  attn.return %o : [B, H, M, 64] f32
}
