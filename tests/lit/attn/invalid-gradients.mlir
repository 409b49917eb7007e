// RUN: attnc-opt %s %{verify}
// Only a gradient sums over heads, and a tally adds up terms at 64-bit places.

attn.graph @g(%k: [B, H, N, 64] f16, %q: [B, 2*H, M, 64] f16) {
  %true = arith.constant true
  %one = arith.constant 1.0 : f32
  // expected-error @below {{sums over heads only as a gradient}}
  %t = attn.attention sum %k, %q, %q
      : [B, H, N, 64] f16, [B, 2*H, M, 64] f16, [B, 2*H, M, 64] f16 -> [B, H, N, 64] f16
      score { ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32): attn.yield %s : f32 }
      mask { ^bb0(%b: i32, %h: i32, %i: i32, %j: i32): attn.yield %true : i1 }
      weight { ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32): attn.yield %one : f32 }
      epilogue { ^bb0(%o: f32, %l: f32, %b: i32, %h: i32, %i: i32, %c: i32): attn.yield %o : f32 }
  attn.return %t : [B, H, N, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %k: [B, H, N, 64] f16) {
  %true = arith.constant true
  %one = arith.constant 1.0 : f32
  // expected-error @below {{is a gradient, so it is a `sum`}}
  %t = attn.attention max gradient %q, %k : [B, H, M, 64] f16, [B, H, N, 64] f16 -> [B, H, M] f32
      score { ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32): attn.yield %s : f32 }
      mask { ^bb0(%b: i32, %h: i32, %i: i32, %j: i32): attn.yield %true : i1 }
      weight { ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32): attn.yield %one : f32 }
      epilogue { ^bb0(%o: f32, %l: f32, %b: i32, %h: i32, %i: i32, %c: i32): attn.yield %o : f32 }
  attn.return %t : [B, H, M] f32
}

// -----

attn.graph @g(%terms: [B, H, M] f32) {
  // expected-error @below {{adds up the f32 of an attn.rows}}
  %t = attn.scatter_add %terms : [B, H, M] f32 -> [H] f32 {
  ^bb0(%b: i32, %h: i32, %i: i32, %j: i32):
    %place = arith.extsi %h : i32 to i64
    attn.yield %place : i64
  }
  attn.return %t : [H] f32
}

// -----

attn.graph @g(%terms: [B, H, M] f32) {
  // expected-error @below {{gives f16, bf16 or f32}}
  %t = attn.scatter_add %terms : [B, H, M] f32 -> [H] i32 {
  ^bb0(%b: i32, %h: i32, %i: i32, %j: i32):
    %place = arith.extsi %h : i32 to i64
    attn.yield %place : i64
  }
  attn.return %t : [H] i32
}
