// RUN: attnc-opt %s %{verify}
// A gather moves whole rows of floats, to places that the graph's inputs give.

attn.graph @g(%q: [B, H, M, 64] f16) {
  // expected-error @below {{takes and gives f16, bf16 or f32 alike}}
  %t = attn.gather %q : [B, H, M, 64] f16 -> [B, H, M, 64] f32 {
  ^bb0(%b: i32, %h: i32, %i: i32):
    attn.place %b, %h, %i
  }
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %codes: [B, H, M, 64] i8) {
  // expected-error @below {{dequantize 8-bit tensors first}}
  %t = attn.gather %codes : [B, H, M, 64] i8 -> [B, H, M, 64] i8 {
  ^bb0(%b: i32, %h: i32, %i: i32):
    attn.place %b, %h, %i
  }
  %u = attn.dequantize %t : [B, H, M, 64] i8 to f16
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16) {
  // expected-error @below {{of rank 4 and one fixed width}}
  %t = attn.gather %q : [B, H, M, 64] f16 -> [B, H, M, 32] f16 {
  ^bb0(%b: i32, %h: i32, %i: i32):
    attn.place %b, %h, %i
  }
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16) {
  // expected-error @below {{moves rows between tensors of rank 3, or of rank 4}}
  %t = attn.gather %q : [B, H, M, 64] f16 -> [B, H, M] f16 {
  ^bb0(%b: i32, %h: i32, %i: i32):
    attn.place %b, %h, %i
  }
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16) {
  // expected-error @below {{needs its region to take three i32}}
  %t = attn.gather %q : [B, H, M, 64] f16 -> [B, H, M, 64] f16 {
  ^bb0(%b: i32, %h: i32):
    attn.place %b, %h, %h
  }
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16) {
  // expected-error @below {{takes no length}}
  %t = attn.gather %q : [B, H, M, 64] f16 -> [B, H, M, 64] f16 {
  ^bb0(%b: i32, %h: i32, %i: i32):
    attn.place %b, %h, %i of %b
  }
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %ids: [B, 8] i32) {
  %some = attn.slice %ids from 0 count 4 : [B, 8] i32
  %t = attn.gather %q : [B, H, M, 64] f16 -> [B, H, M, 64] f16 {
  ^bb0(%b: i32, %h: i32, %i: i32):
    // expected-error @below {{it can read only the graph's inputs}}
    %row = attn.lookup %some[%b, %i] : [B, 4] i32
    attn.place %b, %h, %row
  }
  attn.return %q : [B, H, M, 64] f16
}
