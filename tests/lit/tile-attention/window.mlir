// RUN: attnc-opt %s --fuse-attention \
// RUN:   --choose-schedule='gpu=h100 schedule=blockM=64,blockN=32' \
// RUN:   --tile-attention | FileCheck %s --implicit-check-not=tile.range
// Both sides of a window bound the columns, and no score is tested on its own.

// CHECK: scf.for
// CHECK: tile.keep_columns %{{.+}} from %{{.+}} to %
// CHECK-NOT: tile.iota {{.+}} <1x32xi32>

attn.graph @g(%q: [B, H, M, 64] f16, %k: [B, H, N, 64] f16, %v: [B, H, N, 64] f16, %n: i32) {
  %s = attn.matmul %q, %k transpose_b : [B, H, M, 64] f16, [B, H, N, 64] f16
  %masked = attn.mask %s : [B, H, M, N] f32 {
  ^bb0(%b: i32, %h: i32, %i: i32, %j: i32):
    %past = arith.cmpi sle, %j, %i : i32
    %distance = arith.subi %i, %j : i32
    %near = arith.cmpi slt, %distance, %n : i32
    %visible = arith.andi %past, %near : i1
    attn.yield %visible : i1
  }
  %p = attn.softmax %masked : [B, H, M, N] f32
  %o = attn.matmul %p, %v : [B, H, M, N] f32, [B, H, N, 64] f16
  attn.return %o : [B, H, M, 64] f32
}
