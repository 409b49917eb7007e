// RUN: attnc-opt %s %{verify}
// Codes and scales fit each other, and no other op reads 8-bit tensors.

attn.graph @g(%q: [B, H, M, 64] f16, %codes: [P, H, 16, 64] f16) {
  // expected-error @below {{turns 8-bit codes, of rank 4 and a fixed width}}
  %t = attn.dequantize %codes : [P, H, 16, 64] f16 to f16
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %codes: [P, H, 16, 64] i8) {
  // expected-error @below {{into f16 or bf16}}
  %t = attn.dequantize %codes : [P, H, 16, 64] i8 to f32
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %codes: [P, H, 16, 64] ui8) {
  // expected-error @below {{takes `bits 4` or `bits 6` for ui8}}
  %t = attn.dequantize %codes : [P, H, 16, 64] ui8 to f16
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %codes: [P, H, 16, 64] i8) {
  // expected-error @below {{and only for ui8}}
  %t = attn.dequantize %codes bits 4 : [P, H, 16, 64] i8 to f16
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %codes: [P, H, 16, 64] ui8) {
  // expected-error @below {{needs a multiple of 16 codes in a row}}
  %t = attn.dequantize %codes bits 6 : [P, H, 16, 64] ui8 to f16
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %codes: [P, H, 16, 2048] i8) {
  // expected-error @below {{at most 1024 bytes}}
  %t = attn.dequantize %codes : [P, H, 16, 2048] i8 to f16
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %codes: [P, H, 16, 64] i8, %scales: [P, H, 1, 1] f32) {
  // expected-error @below {{needs float scales for each row}}
  %t = attn.dequantize %codes, %scales : [P, H, 16, 64] i8, [P, H, 1, 1] f32 to f16
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %codes: [P, H, 16, 64] i8, %scales: [P, H, 16, 8] f32) {
  // expected-error @below {{groups of a multiple of 16 codes}}
  %t = attn.dequantize %codes, %scales : [P, H, 16, 64] i8, [P, H, 16, 8] f32 to f16
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %codes: [P, H, 16, 64] i8) {
  // expected-error @below {{can't work on an 8-bit tensor}}
  %t = attn.repeat_heads %codes by 2 : [P, H, 16, 64] i8
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %codes: [B] i8) {
  %t = attn.gather %q : [B, H, M, 64] f16 -> [B, H, M, 64] f16 {
  ^bb0(%b: i32, %h: i32, %i: i32):
    // expected-error @below {{can't work on an 8-bit tensor}}
    %code = attn.lookup %codes[%b] : [B] i8
    attn.place %b, %h, %i
  }
  attn.return %q : [B, H, M, 64] f16
}
