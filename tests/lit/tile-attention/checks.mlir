// RUN: attnc-opt %s --fuse-attention \
// RUN:   --choose-schedule='gpu=h100 schedule=blockM=64,blockN=32' \
// RUN:   --tile-attention | FileCheck %s
// Only a tile whose keys reach the limit tests its scores against it.

// CHECK: scf.for
// CHECK: scf.if
// CHECK-NOT: } else {
// CHECK: attn.nan_if
// CHECK: } else {
// CHECK-NOT: attn.nan_if

attn.graph @g(%q: [B, H, M, 64] f16, %k: [B, H, N, 64] f16, %v: [B, H, N, 64] f16, %limit: i32) {
  %s = attn.matmul %q, %k transpose_b : [B, H, M, 64] f16, [B, H, N, 64] f16
  %checked = attn.map %s : [B, H, M, N] f32 -> f32 {
  ^bb0(%x: f32):
    %j = attn.index 3
    %beyond = arith.cmpi sge, %j, %limit : i32
    %r = attn.nan_if %beyond, %x
    attn.yield %r : f32
  }
  %p = attn.softmax %checked : [B, H, M, N] f32
  %o = attn.matmul %p, %v : [B, H, M, N] f32, [B, H, N, 64] f16
  attn.return %o : [B, H, M, 64] f32
}
