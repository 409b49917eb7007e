// RUN: attnc-opt %s %{verify}
// The types and traits of a graph's inputs.

// expected-error @below {{input "q" is a tensor, and takes nothing in braces}}
attn.graph @g(%q: [B, H, M, 64] f16 {positive}) {
  attn.return %q : [B, H, M, 64] f16
}

// -----

// expected-error @below {{input "x" must be a tensor, an f32 or an i32}}
attn.graph @g(%q: [B, H, M, 64] f16, %x: f64) {
  attn.return %q : [B, H, M, 64] f16
}

// -----

// expected-error @below {{input "x" can't have "negative"}}
attn.graph @g(%q: [B, H, M, 64] f16, %x: f32 {negative}) {
  attn.return %q : [B, H, M, 64] f16
}

// -----

// expected-error @below {{is an i32, so its default must be one}}
attn.graph @g(%q: [B, H, M, 64] f16, %x: i32 {default = 1.5}) {
  attn.return %q : [B, H, M, 64] f16
}

// -----

// expected-error @below {{is promised positive but its default isn't}}
attn.graph @g(%q: [B, H, M, 64] f16, %x: f32 {default = 0.0, positive}) {
  attn.return %q : [B, H, M, 64] f16
}
