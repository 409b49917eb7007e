// RUN: attnc-opt %s --fuse-attention | attnc-opt | FileCheck %s
// A visible score that a condition on the key makes NaN leaves the score, and becomes the check.

// CHECK: attn.attention softmax
// CHECK-NOT: attn.lookup
// CHECK: } check {
// CHECK: attn.lookup %pages
// CHECK: arith.cmpi ult

attn.graph @g(%q: [B, H, M, 64] f16, %k: [B, H, N, 64] f16, %v: [B, H, N, 64] f16,
              %pages: [N] i32, %count: i32) {
  %s = attn.matmul %q, %k transpose_b : [B, H, M, 64] f16, [B, H, N, 64] f16
  %checked = attn.map %s : [B, H, M, N] f32 -> f32 {
  ^bb0(%x: f32):
    %j = attn.index 3
    %page = attn.lookup %pages[%j] : [N] i32
    %exists = arith.cmpi ult, %page, %count : i32
    %never = arith.constant 0xFF800000 : f32
    %isHidden = arith.cmpf oeq, %x, %never : f32
    %passes = arith.ori %exists, %isHidden : i1
    %nan = arith.constant 0x7FC00000 : f32
    %r = arith.select %passes, %x, %nan : f32
    attn.yield %r : f32
  }
  %p = attn.softmax %checked : [B, H, M, N] f32
  %o = attn.matmul %p, %v : [B, H, M, N] f32, [B, H, N, 64] f16
  attn.return %o : [B, H, M, 64] f32
}
