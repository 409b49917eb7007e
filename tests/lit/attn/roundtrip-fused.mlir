// RUN: attnc-opt %s | attnc-opt | FileCheck %s
// RUN: attnc-opt %s --mlir-print-op-generic | attnc-opt | FileCheck %s
// The ops that fusion makes.

attn.graph @g(%q: [B, H, M, 64] f16, %k: [B, H, N, 64] f16, %n: i32, %f: f32) {
  %true = arith.constant true
  // CHECK: attn.rows [-64] : [B, H, M, 64] f16 {
  %rows = attn.rows [-64] : [B, H, M, 64] f16 {
  ^bb0(%b: i32, %h: i32, %i: i32, %j: i32):
    // CHECK: attn.lookup %q[{{.+}}] run 8
    %x = attn.lookup %q[%b, %h, %i, %j] run 8 : [B, H, M, 64] f16
    attn.yield %x : f32
    // CHECK: }, {
  }, {
  ^bb0(%b: i32, %h: i32, %i: i32, %j: i32, %largest: f32):
    attn.yield %largest : f32
  }
  // CHECK: attn.attention max %{{.+}}, %k : {{.+}} -> [B, H, M] f32
  // CHECK-NEXT: schedule #tile.schedule<"h100", "blockN=64">
  // CHECK-NEXT: score {
  %t = attn.attention max %rows, %k : [B, H, M, 64] f16, [B, H, N, 64] f16 -> [B, H, M] f32
      schedule #tile.schedule<"h100", "blockN=64">
      score { ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32): attn.yield %s : f32 }
      mask { ^bb0(%b: i32, %h: i32, %i: i32, %j: i32): attn.yield %true : i1 }
      weight { ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32): attn.yield %f : f32 }
      epilogue { ^bb0(%o: f32, %l: f32, %b: i32, %h: i32, %i: i32, %j: i32): attn.yield %o : f32 }
  // CHECK: attn.selection %q, %k rank %n : {{.+}} -> [B, H, M] f32
  // CHECK-NEXT: term {
  %kth = attn.selection %q, %k rank %n : [B, H, M, 64] f16, [B, H, N, 64] f16 -> [B, H, M] f32
      term { ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32): attn.yield %s : f32 }
      score { ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32): attn.yield %s : f32 }
      mask { ^bb0(%b: i32, %h: i32, %i: i32, %j: i32): attn.yield %true : i1 }
  attn.return %t, %kth : [B, H, M] f32, [B, H, M] f32
}
