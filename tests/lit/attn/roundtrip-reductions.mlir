// RUN: attnc-opt %s | attnc-opt | FileCheck %s
// RUN: attnc-opt %s --mlir-print-op-generic | attnc-opt | FileCheck %s
// Products and reductions, with the types that they infer.

attn.graph @g(%q: [B, H, M, 64] f16, %k: [B, H, N, 64] f16, %v: [B, H, N, 64] f16, %n: i32) {
  // CHECK: attn.matmul %{{.+}}, %{{.+}} transpose_b : [B, H, M, 64] f16, [B, H, N, 64] f16
  %s = attn.matmul %q, %k transpose_b : [B, H, M, 64] f16, [B, H, N, 64] f16
  // CHECK: attn.softmax %{{.+}} : [B, H, M, N] f32
  %p = attn.softmax %s : [B, H, M, N] f32
  // CHECK: attn.matmul %{{.+}}, %{{.+}} : [B, H, M, N] f32, [B, H, N, 64] f16
  %o = attn.matmul %p, %v : [B, H, M, N] f32, [B, H, N, 64] f16
  // CHECK: attn.logsumexp %{{.+}} : [B, H, M, N] f32
  %lse = attn.logsumexp %s : [B, H, M, N] f32
  // CHECK: attn.logsumexp %{{.+}} keepdim : [B, H, M, N] f32
  %kept = attn.logsumexp %s keepdim : [B, H, M, N] f32
  // CHECK: attn.sum %{{.+}} : [B, H, M, N] f32
  %sum = attn.sum %s : [B, H, M, N] f32
  // CHECK: attn.max %{{.+}} : [B, H, M, 1] f32
  %max = attn.max %sum : [B, H, M, 1] f32
  // CHECK: attn.max %{{.+}} propagate_nan : [B, H, M, N] f32
  %top = attn.max %s propagate_nan : [B, H, M, N] f32
  // CHECK: attn.kth_largest %{{.+}}, %{{.+}} : [B, H, M, N] f32
  %kth = attn.kth_largest %s, %n : [B, H, M, N] f32
  // CHECK: attn.return %{{.+}}, %{{.+}}, %{{.+}} : [B, H, M, 64] f32, [B, H, M] f32, [B, H, M, 1] f32
  attn.return %o, %lse, %kept : [B, H, M, 64] f32, [B, H, M] f32, [B, H, M, 1] f32
}
