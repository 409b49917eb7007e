// RUN: attnc-opt %s --fuse-attention | FileCheck %s %{no-other-passes}
// Repeated heads are read where they are.

// CHECK: attn.attention softmax %query, %k, %v : [B, 4*H, M, 64] f16, [B, H, N, 64] f16, [B, H, N, 64] f16

attn.graph @g(%k: [B, H, N, 64] f16, %v: [B, H, N, 64] f16, %query: [B, 4*H, M, 64] f16) {
  %keys = attn.repeat_heads %k by 4 : [B, H, N, 64] f16
  %values = attn.repeat_heads %v by 4 : [B, H, N, 64] f16
  %s = attn.matmul %query, %keys transpose_b : [B, 4*H, M, 64] f16, [B, 4*H, N, 64] f16
  %p = attn.softmax %s : [B, 4*H, M, N] f32
  %o = attn.matmul %p, %values : [B, 4*H, M, N] f32, [B, 4*H, N, 64] f16
  attn.return %o : [B, 4*H, M, 64] f32
}
