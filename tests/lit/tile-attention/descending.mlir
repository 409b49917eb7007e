// RUN: attnc-opt %s --fuse-attention \
// RUN:   --choose-schedule='gpu=h100 schedule=blockM=64,blockN=32' \
// RUN:   --tile-attention | FileCheck %s
// With a bias by position, the loop goes down from the diagonal, where the maximum likely is.

// CHECK: scf.for %[[ROUND:[^ ]+]] =
// CHECK-NEXT: %[[BLOCK:.+]] = arith.subi %{{.+}}, %[[ROUND]]
// CHECK-NEXT: %[[KEY:.+]] = arith.muli %[[BLOCK]], %c32_i32
// CHECK: tile.load %k[{{.+}}, %[[KEY]]]

attn.graph @g(%q: [B, H, M, 64] f16, %k: [B, H, N, 64] f16, %v: [B, H, N, 64] f16, %f: f32) {
  %s = attn.matmul %q, %k transpose_b : [B, H, M, 64] f16, [B, H, N, 64] f16
  %biased = attn.map %s : [B, H, M, N] f32 -> f32 {
  ^bb0(%x: f32):
    %i = attn.index 2
    %j = attn.index 3
    %offset = arith.subi %j, %i : i32
    %distance = arith.sitofp %offset : i32 to f32
    %r = math.fma %distance, %f, %x : f32
    attn.yield %r : f32
  }
  %masked = attn.mask %biased : [B, H, M, N] f32 {
  ^bb0(%b: i32, %h: i32, %i: i32, %j: i32):
    %visible = arith.cmpi sle, %j, %i : i32
    attn.yield %visible : i1
  }
  %p = attn.softmax %masked : [B, H, M, N] f32
  %o = attn.matmul %p, %v : [B, H, M, N] f32, [B, H, N, 64] f16
  attn.return %o : [B, H, M, 64] f32
}
