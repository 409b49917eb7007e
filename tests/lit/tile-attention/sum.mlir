// RUN: attnc-opt %s --fuse-attention \
// RUN:   --choose-schedule='gpu=h100 schedule=blockM=64,blockN=32' \
// RUN:   --tile-attention | FileCheck %s --implicit-check-not=tile.row_max
// Without a softmax there is no maximum, and a hidden weight is zero.

// CHECK: scf.for
// CHECK: tile.keep_columns {{.+}} zeros
// CHECK: tile.matmul {{.+}} plus

attn.graph @g(%q: [B, H, M, 64] f16, %k: [B, H, N, 64] f16, %v: [B, H, N, 64] f16) {
  %s = attn.matmul %q, %k transpose_b : [B, H, M, 64] f16, [B, H, N, 64] f16
  %p = attn.map %s : [B, H, M, N] f32 -> f32 {
  ^bb0(%x: f32):
    %r = math.tanh %x : f32
    attn.yield %r : f32
  }
  %o = attn.matmul %p, %v : [B, H, M, N] f32, [B, H, N, 64] f16
  attn.return %o : [B, H, M, 64] f32
}
