// RUN: attnc-opt %s --fuse-attention \
// RUN:   --choose-schedule='gpu=h100 schedule=blockM=64,blockN=32' \
// RUN:   --tile-attention | FileCheck %s
// Where a clamped index is the same for a whole block, the table is read once for the block.

// CHECK: %[[BIAS:.+]] = attn.lookup %table
// CHECK-NEXT: scf.if
// CHECK-NOT: attn.lookup
// CHECK: arith.addf %{{.+}}, %[[BIAS]]
// CHECK: } else {
// CHECK: attn.lookup %table

attn.graph @g(
    %q: [B, H, M, 64] f16,
    %k: [B, H, N, 64] f16,
    %v: [B, H, N, 64] f16,
    %table: [129] f32) {
  %s = attn.matmul %q, %k transpose_b : [B, H, M, 64] f16, [B, H, N, 64] f16
  %biased = attn.map %s : [B, H, M, N] f32 -> f32 {
  ^bb0(%x: f32):
    %c0 = arith.constant 0 : i32
    %c128 = arith.constant 128 : i32
    %i = attn.index 2
    %j = attn.index 3
    %distance = arith.subi %i, %j : i32
    %past = arith.maxsi %distance, %c0 : i32
    %clamped = arith.minsi %past, %c128 : i32
    %bias = attn.lookup %table[%clamped] : [129] f32
    %r = arith.addf %x, %bias : f32
    attn.yield %r : f32
  }
  %p = attn.softmax %biased : [B, H, M, N] f32
  %o = attn.matmul %p, %v : [B, H, M, N] f32, [B, H, N, 64] f16
  attn.return %o : [B, H, M, 64] f32
}
