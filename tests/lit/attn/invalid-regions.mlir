// RUN: attnc-opt %s %{verify}
// A region takes its op's elements, yields one, and holds known scalar ops.

attn.graph @g(%q: [B, H, M, 64] f16) {
  // expected-error @below {{needs its region to take ('f32')}}
  %t = attn.map %q : [B, H, M, 64] f16 -> f32 {
  ^bb0(%x: f32, %y: f32):
    attn.yield %x : f32
  }
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %sc: [B, H, M, N] f32) {
  // expected-error @below {{needs its region to yield one 'i1'}}
  %t = attn.mask %sc : [B, H, M, N] f32 {
  ^bb0(%b: i32, %h: i32, %i: i32, %j: i32):
    attn.yield %j : i32
  }
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %f: f32) {
  %t = attn.map -> [M] f32 {
    // expected-error @below {{isn't among the scalar ops that attnc compiles}}
    // expected-note @below {{write it with:}}
    %y = math.cbrt %f : f32
    attn.yield %y : f32
  }
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %f: f32) {
  // expected-error @below {{must work on f32, i1, i32 or i64 here}}
  %wide = arith.extf %f : f32 to f64
  attn.return %q : [B, H, M, 64] f16
}
