// RUN: attnc-opt %s --canonicalize | FileCheck %s
// Arithmetic on constants folds inside a region.

// CHECK: %[[SCALE:.+]] = arith.constant 1.250000e-01
// CHECK-NOT: math.sqrt
// CHECK: arith.mulf %{{.+}}, %[[SCALE]]

attn.graph @g(%sc: [B, H, M, N] f32) {
  %t = attn.map %sc : [B, H, M, N] f32 -> f32 {
  ^bb0(%x: f32):
        %width = arith.constant 64.0 : f32
        %one = arith.constant 1.0 : f32
        %root = math.sqrt %width : f32
        %scale = arith.divf %one, %root : f32
        %r = arith.mulf %x, %scale : f32
        attn.yield %r : f32
  }
  attn.return %t : [B, H, M, N] f32
}
