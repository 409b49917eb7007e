// RUN: not attnc emit %s --gpu h100 2>&1 | FileCheck %s
// A refusal names the place in the user's program that the op came from.

// CHECK: model.py:12:8: error: can't fuse this

attn.graph @g(%q: [B, H, M, 64] f16, %k: [B, H, N, 64] f16) {
  %s = attn.matmul %q, %k transpose_b : [B, H, M, 64] f16, [B, H, N, 64] f16
  %p = attn.softmax %s : [B, H, M, N] f32 loc("model.py":12:8)
  attn.return %p : [B, H, M, N] f32
}
