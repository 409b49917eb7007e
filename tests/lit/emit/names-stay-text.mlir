// RUN: attnc emit %s --gpu a100 | FileCheck %s --implicit-check-not='{{^#error}}'
// A graph's name can't end a comment, and an input may be named after a C++ keyword.

// CHECK: __global__
// CHECK-NOT: {{ (int|class)[,)]}}
// CHECK: {{\) \{$}}

attn.graph @"a\n#error b"(%int: [B, H, M, 64] f16, %class: [B, H, N, 64] f16) {
  %s = attn.matmul %int, %class transpose_b : [B, H, M, 64] f16, [B, H, N, 64] f16
  %lse = attn.logsumexp %s : [B, H, M, N] f32
  attn.return %lse : [B, H, M] f32
}
