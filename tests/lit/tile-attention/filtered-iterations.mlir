// RUN: attnc-opt %s --fuse-attention \
// RUN:   --choose-schedule='gpu=h100 schedule=blockM=64,blockN=32' \
// RUN:   --tile-attention | FileCheck %s
// A mask that isn't one range of keys is tested for each block, before the block is loaded.

// CHECK: scf.for
// CHECK-NOT: tile.load
// CHECK: scf.if
// CHECK-NEXT: tile.load %k
// CHECK: tile.load %v
// CHECK: } else {
// CHECK-NEXT: scf.yield

attn.graph @g(%q: [B, H, M, 64] f16, %k: [B, H, N, 64] f16, %v: [B, H, N, 64] f16) {
  %s = attn.matmul %q, %k transpose_b : [B, H, M, 64] f16, [B, H, N, 64] f16
  %masked = attn.mask %s : [B, H, M, N] f32 {
  ^bb0(%b: i32, %h: i32, %i: i32, %j: i32):
    %c64 = arith.constant 64 : i32
    %first = arith.cmpi slt, %j, %c64 : i32
    %later = arith.cmpi sge, %j, %i : i32
    %visible = arith.ori %first, %later : i1
    attn.yield %visible : i1
  }
  %p = attn.softmax %masked : [B, H, M, N] f32
  %o = attn.matmul %p, %v : [B, H, M, N] f32, [B, H, N, 64] f16
  attn.return %o : [B, H, M, 64] f32
}
