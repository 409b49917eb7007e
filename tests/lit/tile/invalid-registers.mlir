// RUN: attnc-opt %s %{verify}
// Roles trade only the registers that their block has.

attn.graph @g(%q: [B, H, M, 64] f16, %n: i32) {
  tile.kernel <"h100", ""> grid %n {
    // expected-error @below {{can trade registers only in eights}}
    tile.role "r" count 1 warps 4 registers 100 {
    ^bb0(%me: i32):
    }
  }
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %n: i32) {
  // expected-error @below {{needs a register budget for every role, or for none}}
  tile.kernel <"h100", ""> grid %n {
    tile.role "r" count 1 warps 4 registers 40 {
    ^bb0(%me: i32):
    }
    tile.role "r" count 1 warps 4 {
    ^bb0(%me: i32):
    }
  }
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %n: i32) {
  // expected-error @below {{has roles that take 67584 registers; a CTA of 384 threads has 64512}}
  tile.kernel <"h100", ""> grid %n {
    tile.role "r" count 3 warps 4 registers 176 {
    ^bb0(%me: i32):
    }
  }
  attn.return %q : [B, H, M, 64] f16
}
