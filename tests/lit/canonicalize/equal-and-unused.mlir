// RUN: attnc-opt %s --canonicalize | FileCheck %s
// Equal ops become one, and unused ones go.

// CHECK: %[[S:.+]] = attn.matmul
// CHECK-NEXT: attn.sum %[[S]]
// CHECK-NEXT: attn.max %[[S]]
// CHECK-NEXT: attn.return

attn.graph @g(%q: [B, H, M, 64] f16, %k: [B, H, N, 64] f16) {
  %s = attn.matmul %q, %k transpose_b : [B, H, M, 64] f16, [B, H, N, 64] f16
  %again = attn.matmul %q, %k transpose_b : [B, H, M, 64] f16, [B, H, N, 64] f16
  %p = attn.softmax %s : [B, H, M, N] f32
  %sum = attn.sum %s : [B, H, M, N] f32
  %max = attn.max %again : [B, H, M, N] f32
  attn.return %sum, %max : [B, H, M, 1] f32, [B, H, M, 1] f32
}
