// RUN: attnc-opt %s %{verify}
// What a tensor type may hold.

// expected-error @below {{a tensor has 1 to 6 axes, not 0}}
attn.graph @g(%t: [] f32) {}

// -----

// expected-error @below {{a tensor has 1 to 6 axes, not 7}}
attn.graph @g(%t: [1, 1, 1, 1, 1, 1, 1] f32) {}

// -----

// expected-error @below {{size 0*H is out of range}}
attn.graph @g(%t: [0*H] f32) {}

// -----

// expected-error @below {{size 536870913 is out of range}}
attn.graph @g(%t: [536870913] f32) {}

// -----

// expected-error @below {{expected a size: a number, a symbol, or a multiple such as 4*H}}
attn.graph @g(%t: [B, ?] f32) {}

// -----

// expected-error @below {{a tensor holds f16, bf16, f32, i1, i32 or i64, or codes of f8E4M3FN, f8E5M2, i8 or ui8, not 'f64'}}
attn.graph @g(%t: [B] f64) {}
