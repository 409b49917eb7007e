// RUN: attnc-opt %s %{verify}
// A scatter rounds floats into a new tensor, or into an input that nothing else uses.

attn.graph @g(%q: [B, H, M, 64] f16) {
  // expected-error @below {{puts f16, bf16 or f32 into one of those}}
  %t = attn.scatter %q : [B, H, M, 64] f16 -> [B, H, M, 64] i32 {
  ^bb0(%b: i32, %h: i32, %i: i32):
    attn.place %b, %h, %i
  }
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %lse: [B, H, M] f32) {
  // expected-error @below {{gives f32 where it has rank 3}}
  %t = attn.scatter %lse : [B, H, M] f32 -> [B, H, M] f16 {
  ^bb0(%b: i32, %h: i32, %i: i32):
    attn.place %b, %h, %i
  }
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %pool: [P, H, 16, 64] f16) {
  %old = attn.cast %pool : [P, H, 16, 64] f16 to f32
  // expected-error @below {{that has no other use}}
  %t = attn.scatter %q into %pool : [B, H, M, 64] f16 -> [P, H, 16, 64] f16 {
  ^bb0(%b: i32, %h: i32, %i: i32):
    attn.place %b, %h, %i
  }
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %pool: [P, H, 16, 64] f32) {
  %copy = attn.cast %pool : [P, H, 16, 64] f32 to f16
  // expected-error @below {{updates an input}}
  %t = attn.scatter %q into %copy : [B, H, M, 64] f16 -> [P, H, 16, 64] f16 {
  ^bb0(%b: i32, %h: i32, %i: i32):
    attn.place %b, %h, %i
  }
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %pool: [P, H, 16, 64] f16) {
  // expected-error @below {{don't return it too}}
  %t = attn.scatter %q into %pool : [B, H, M, 64] f16 -> [P, H, 16, 64] f16 {
  ^bb0(%b: i32, %h: i32, %i: i32):
    attn.place %b, %h, %i
  }
  attn.return %t : [P, H, 16, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16) {
  // expected-error @below {{needs a length that depends on the batch alone}}
  %t = attn.scatter %q : [B, H, M, 64] f16 -> [B, H, M, 64] f16 {
  ^bb0(%b: i32, %h: i32, %i: i32):
    %length = arith.addi %b, %h : i32
    attn.place %b, %h, %i of %length
  }
  attn.return %q : [B, H, M, 64] f16
}
